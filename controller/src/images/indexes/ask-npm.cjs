// Prints npm's registries and logins, which `npm config` hides. The argument is the path of npm's own script.
const Npm = require(require("node:path").join(process.argv[1], "../../lib/npm.js"));

process.argv.length = 1;
const { config } = new Npm();
config.load().then(() => {
  const { flat } = config;
  const isWanted = (key) => /(^|:)registry$|^\/\//.test(key);
  const values = Object.entries(flat).filter(([key]) => isWanted(key));
  const settings = {
    values: Object.fromEntries(values.map(([key, value]) => [key, String(value)])),
    is_default: config.isDefault("registry"),
    is_lax: flat.strictSSL === false,
    certificates: [flat.ca ?? []].flat().join("\n"),
  };
  console.log(JSON.stringify(settings));
});
