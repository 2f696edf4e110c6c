// Node.js looks in /node_modules, which is napbox's, before NODE_PATH. What the user installed globally is to win.
const Module = require("node:module");
const globals = `${process.env.NPM_CONFIG_PREFIX}/lib/node_modules`;

if (require("node:fs").existsSync(globals)) {
  const folders = Module._nodeModulePaths;
  Module._nodeModulePaths = (from) => folders(from).flatMap((it) => (it === "/node_modules" ? [globals, it] : [it]));

  const forImports = `
    export async function resolve(name, context, next) {
      const found = await next(name, context);
      if (!found.url.startsWith("file:///node_modules/") || /^[./#]|:/.test(name)) return found;
      return next(name, { ...context, parentURL: ${JSON.stringify(`file://${globals}/`)} }).catch(() => found);
    }`;
  // The hook costs a thread, so it is set only where some package is in both places.
  const isInBoth = (name) => !name.startsWith(".") && require("node:fs").existsSync(`/node_modules/${name}`);
  if (require("node:worker_threads").isMainThread && require("node:fs").readdirSync(globals).some(isInBoth)) {
    Module.register?.(`data:text/javascript,${encodeURIComponent(forImports)}`);
  }
}
