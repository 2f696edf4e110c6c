// Runs the manual's TypeScript and shell examples. A comment after `console.log` is what it must print.
import assert from "node:assert/strict";
import { mkdtempSync, readFileSync, writeFileSync } from "node:fs";
import { test } from "node:test";

import { run } from "./support.js";

const manual = readFileSync(process.env.CLIENTS_MANUAL, "utf8");
const captures = (text, pattern) => [...text.matchAll(pattern)].map((match) => match[1]);

const BARE_NUMBERS = `
import { Napbox } from "napbox";
// @ts-expect-error
new Napbox().create({ memory: 512 });
// @ts-expect-error
new Napbox().create({ memory: "512" });
// @ts-expect-error
new Napbox().execute({ code: "", timeout: 30 });
new Napbox().create({ memory: "1.5g", idle: "off", lifetime: "1h30m" });
`;

test("the examples compile against the installed types, and print what they say", async () => {
  const [examples, folder] = [captures(manual, /```ts\n([^]*?)```/g), mkdtempSync("examples-")];
  assert.notEqual(examples.length, 0);
  const sources = [...examples, BARE_NUMBERS].map((source, number) => {
    writeFileSync(`${folder}/${number}.mts`, source);
    return `${folder}/${number}.mts`;
  });
  const tools = `${process.env.CLIENTS_NODE_TOOLS}/node_modules`;
  const flags = ["--strict", "--target", "es2022", "--module", "nodenext", "--typeRoots", `${tools}/@types`];
  const compiled = run(`${tools}/.bin/tsc`, [...flags, "--types", "node", ...sources]);
  assert.equal(await compiled.catch((error) => error.stdout || error), "");
  for (const [number, example] of examples.entries()) {
    const printed = (await run("node", [`${folder}/${number}.mjs`])).split("\n").filter(Boolean);
    assert.deepEqual(printed, captures(example, /console\.log.*; \/\/ (.*)/g));
  }
});

test("npx runs the binary that the tarball carries", async () => {
  const examples = captures(manual, /```sh\n([^]*?)```/g);
  assert.deepEqual(examples, ['npx napbox run "node --version"\n']);
  // Offline, so that npx cannot fall back on a registry's package of that name.
  assert.match(await run("sh", ["-c", examples[0]], { npm_config_offline: "true" }), /^v\d+\.\d+\.\d+\n$/);
});
