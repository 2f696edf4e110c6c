// Lets an ES module use `require` too.
globalThis.require ??= require("node:module").createRequire(`${process.cwd()}/`);
