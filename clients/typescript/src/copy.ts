/** Copying folders, by the napbox binary: it keeps modes, times and links, and confines what a sandbox sends. */
import { execFile } from "node:child_process";

import { errorFromAnswer, warn } from "./errors.js";
import type { Abortable } from "./options.js";
import { binaryPath, type Endpoint } from "./private-server.js";

/** Both ends are in the words of `napbox cp`. */
export interface Copy extends Abortable {
  source: string;
  destination: string;
}

export function runCopy({ url, key }: Endpoint, { source, destination, signal }: Copy): Promise<void> {
  const env = { ...process.env, NAPBOX_HOST: url, NAPBOX_KEY: key };
  const words = ["--json", "cp", "--", source, destination];
  return new Promise((resolve, reject) => {
    execFile(binaryPath(process.env), words, { env, signal }, (failure, stdout, stderr) => {
      if (signal?.aborted) return reject(signal.reason as Error);
      if (failure) return reject(errorFromAnswer("napbox cp failed", stdout || stderr || failure.message));
      for (const line of stderr.split("\n").filter(Boolean)) warn(line.replace(/^napbox: /, ""));
      resolve();
    });
  });
}
