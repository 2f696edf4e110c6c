type Prefix = "k" | "m" | "g" | "t" | "K" | "M" | "G" | "T";
type Span = `${number}${"ms" | "s" | "m" | "h" | "d"}`;

/** Bytes with a unit, such as "512MiB" or "1.5g", always in powers of 1024. */
export type Size = `${number}${"B" | "b" | `${Prefix}${"" | "B" | "b" | "iB"}`}`;

/** A time with a unit, such as "500ms", "30s" or "1h30m". */
export type Duration = Span | `${number}${"m" | "h" | "d"}${Span}`;

export type Timeout = Duration | "off";

const SIZES = ["memory", "shm", "disk", "maxOutput"];
const DURATIONS = ["idle", "lifetime", "grace", "timeout"];

/** Refuses a bare number from callers that no compiler has checked. */
export function checkUnit(name: string, value: unknown): void {
  const example = SIZES.includes(name) ? "512MiB" : DURATIONS.includes(name) ? "30s" : undefined;
  if (example && typeof value !== "string") {
    throw new TypeError(`${name} needs a unit: write "${example}", not ${String(value)}`);
  }
}
