//! Durations as users type them, the same for both binaries.

use std::time::Duration;

/// Ten years: far above real use, and far below what any clock can add.
const LONGEST: Duration = Duration::from_secs(3650 * 24 * 3600);

/// Reads `500ms`, `90s` or `1h30m`, in either letter case. The error says what to write instead.
pub fn parse(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    if text
        .parse::<f64>()
        .is_ok_and(|number| number.is_finite() && number >= 0.0)
    {
        return Err(format!(
            "{text} has no unit; write {text}s for seconds or {text}m for minutes"
        ));
    }
    // humantime would read "5M" as five months.
    match humantime::parse_duration(&text.to_ascii_lowercase()) {
        Ok(duration) if duration <= LONGEST => Ok(duration),
        Ok(_) => Err(format!(
            "{text} is longer than ten years; write a shorter time"
        )),
        Err(_) => Err(format!(
            "{text:?} is not a duration; write it like 500ms, 90s or 1h30m"
        )),
    }
}
