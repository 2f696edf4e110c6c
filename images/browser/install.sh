# shellcheck shell=sh
install_system chromium-headless-shell fonts-liberation
keep_packages

# Playwright says where it would have downloaded its browser when it fails to launch; Debian's goes there.
cd /opt/napbox || exit
export PLAYWRIGHT_BROWSERS_PATH=/opt/napbox/browsers
node -e '
const { chromium } = require("playwright");
chromium.launch().catch((error) => {
    console.log(chromium.executablePath());
    console.log(error.message.match(/\/opt\/napbox\/browsers\/\S+/)[0]);
});' | while read -r expected; do
    mkdir -p "${expected%/*}"
    ln -sf /usr/bin/chromium-headless-shell "$expected"
done
test -d "$PLAYWRIGHT_BROWSERS_PATH"
rm -rf /tmp/playwright*
