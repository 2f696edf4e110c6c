import type { ErrorKind } from "./schema.js";

/** `connection_failed` is the client's own: the server could not be reached or broke off, and a command may have run. */
export type ErrorCode = ErrorKind | "connection_failed";

/** A failure of napbox's own. A command that ran and failed is a result, not an error. */
export class NapboxError extends Error {
  override readonly name = "NapboxError";

  constructor(
    readonly code: ErrorCode,
    message: string,
    /** What to do about it. */
    readonly fix?: string,
    options?: ErrorOptions,
  ) {
    super(fix ? `${message}; ${fix}` : message, options);
  }
}

/** For something that the user may not expect, from a call whose result has no place for it. */
export function warn(message: string): void {
  process.emitWarning(message, "NapboxWarning");
}

export interface ErrorBody {
  code: ErrorCode;
  message: string;
  fix?: string;
}

export function errorFromAnswer(source: string, answer: string): NapboxError {
  try {
    const { code, message, fix } = JSON.parse(answer) as Partial<ErrorBody>;
    if (code && message) return new NapboxError(code, message, fix);
  } catch {
    // A proxy's page, or a crash.
  }
  return new NapboxError("connection_failed", `${source}: ${answer.slice(0, 200).trim() || "no answer"}`);
}
