import type { Exit, Result } from "./schema.js";

export type { Capability, Checkpoint, CommandInfo, Converged, Entry, Exit, Result, SandboxInfo, Spec } from "./schema.js";

/** A run's `outputs`, and why any is missing. */
export type OutputFiles = Pick<Result, "files" | "missing">;

/** In output, `data` is byte for byte, `text` has whole characters, and `offset` is where logs would resume. */
export type StreamEvent =
  | { type: "stdout" | "stderr"; data: Uint8Array; text: string; offset: number }
  | { type: "gap"; missed: number; offset: number }
  | { type: "warning"; message: string }
  | ({ type: "files" } & OutputFiles)
  | ({ type: "exit" } & Exit);
