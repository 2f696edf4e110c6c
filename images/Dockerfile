# One runtime's image, for publishing; see scripts/build-images. napbox itself runs the same scripts in a sandbox.
ARG PARENT
ARG NPM_IMAGE

FROM ${NPM_IMAGE} AS packages
ARG NPM
WORKDIR /packages
RUN mkdir python node_modules && if [ -n "$NPM" ]; then npm install --prefix . --no-save --no-audit --no-fund $NPM; fi

FROM ${PARENT}
ARG RUNTIME
RUN --mount=target=/definitions --mount=from=packages,source=/packages,target=/.napbox/packages \
    cat /definitions/install-system.sh "/definitions/$RUNTIME/install.sh" >/tmp/install.sh && sh /tmp/install.sh && rm /tmp/install.sh
ENTRYPOINT []
CMD ["sh"]
