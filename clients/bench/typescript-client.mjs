// Prints the median milliseconds of `exec`. Run it from a folder in which the napbox package is installed.
import { createRequire } from "node:module";
import { pathToFileURL } from "node:url";

const [WARM_UP, ROUNDS] = [20, 200];
const [url, key, name] = process.argv.slice(2);
if (!name) throw new Error("usage: node typescript-client.mjs URL KEY SANDBOX");

const { Napbox } = await import(pathToFileURL(createRequire(`${process.cwd()}/`).resolve("napbox")).href);
const sandbox = new Napbox({ url, key }).sandbox(name);
const times = [];
for (let round = 0; round < WARM_UP + ROUNDS; round++) {
  const start = performance.now();
  if ((await sandbox.exec(["true"])).exitCode !== 0) throw new Error("the measured call failed");
  times.push(performance.now() - start);
}
const median = times.slice(WARM_UP).sort((a, b) => a - b)[ROUNDS / 2];
console.log(JSON.stringify({ typescript: Number(median.toFixed(3)) }));
