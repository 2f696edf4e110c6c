# shellcheck shell=sh
# Prints text that holds the URL of every mirror that the given package manager is configured with.
case $1 in
pip)
    python3 -c 'from pip._internal.models.index import PyPI; print(PyPI.simple_url)'
    python3 -m pip config list
    ;;
npm)
    npm config get registry
    npm config list
    ;;
system)
    cat /etc/apt/sources.list /etc/apt/sources.list.d/* /etc/apk/repositories /etc/yum.repos.d/* | grep -v '^ *#'
    ;;
esac 2>/dev/null
exit 0
