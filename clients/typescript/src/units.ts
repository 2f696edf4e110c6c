type Prefix = "k" | "m" | "g" | "t" | "K" | "M" | "G" | "T";
type Span = `${number}${"ms" | "s" | "m" | "h" | "d"}`;

/** Bytes with a unit, such as "512MiB" or "1.5g", always in powers of 1024. */
export type Size = `${number}${"B" | "b" | `${Prefix}${"" | "B" | "b" | "iB"}`}`;

/** A time with a unit, such as "500ms", "30s" or "1h30m". */
export type Duration = Span | `${number}${"m" | "h" | "d"}${Span}`;

export type Timeout = Duration | "off";
