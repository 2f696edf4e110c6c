// Reports the environment as the code found it and as it left it, for a session to carry over.
const path = process.env.NAPBOX_REPORT;
const snapshot = () => Object.entries(process.env).map(([name, value]) => `${name}=${value}\0`).join("");
if (path) {
  delete process.env.NAPBOX_REPORT;
  const before = snapshot();
  process.on("exit", () => require("node:fs").writeFileSync(path, `${before}\0${snapshot()}\0`));
}
