/** This machine's side of uploads and downloads. */
import { randomUUID } from "node:crypto";
import { createReadStream, statSync } from "node:fs";
import { mkdir, rename, rm, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";

import { NapboxError } from "./errors.js";

/** Opens the file only once it is wanted, so that a refused upload leaks nothing. */
export async function* readLocal(path: string): AsyncGenerator<Uint8Array> {
  yield* createReadStream(path, { highWaterMark: 512 << 10 });
}

/** The mode for a copy of a file, which its owner can always replace. */
export function copiedMode(mode: number): number {
  return (mode & 0o777) | 0o600;
}

/** The file takes the path only once it is whole. It is no more open than one that it replaces. */
export async function saveLocal(path: string, chunks: AsyncIterable<Uint8Array>, mode = 0o666): Promise<void> {
  const old = statSync(path, { throwIfNoEntry: false });
  if (old?.isDirectory()) throw new NapboxError("is_a_folder", `${path} is a folder`, "name a file in it");
  await mkdir(dirname(path), { recursive: true });
  const partial = join(dirname(path), `.napbox-${randomUUID()}`);
  try {
    await writeFile(partial, chunks, { flag: "wx", mode: copiedMode(old?.mode ?? mode) });
    await rename(partial, path);
  } finally {
    await rm(partial, { force: true });
  }
}
