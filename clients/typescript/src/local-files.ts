/** This machine's side of uploads and downloads. */
import { randomUUID } from "node:crypto";
import { createReadStream } from "node:fs";
import { rename, rm, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";

/** Opens the file only once it is wanted, so that a refused upload leaks nothing. */
export async function* readLocal(path: string): AsyncGenerator<Uint8Array> {
  yield* createReadStream(path, { highWaterMark: 512 << 10 });
}

/** The file takes the path only once it is whole. */
export async function saveLocal(path: string, chunks: AsyncIterable<Uint8Array>): Promise<void> {
  const partial = join(dirname(path), `.napbox-${randomUUID()}`);
  try {
    await writeFile(partial, chunks, { flag: "wx" });
    await rename(partial, path);
  } finally {
    await rm(partial, { force: true });
  }
}
