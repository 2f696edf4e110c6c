//! Sizes, durations and CPU counts. Each prints in a form that reads back exactly.

use std::{fmt, str::FromStr, time::Duration};

use serde::{Deserialize, Serialize};

use super::{as_text, schema};
use crate::error::{Error, Result};

/// A number of bytes. As text: `512m`, `512MiB` or `1.5G`, always in powers of 1024.
///
/// A bare number is not a size:
///
/// ```compile_fail
/// napbox::Options::new().memory(512);
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Size(u64);

const UNITS: [&str; 5] = ["B", "KiB", "MiB", "GiB", "TiB"];
/// One pebibyte: above any real limit, and far below what engines can count.
const LARGEST: u64 = 1 << 50;

impl Size {
    /// So many bytes.
    pub const fn bytes(count: u64) -> Self {
        Self(count)
    }

    /// So many times 1024 bytes.
    pub const fn kib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 10))
    }

    /// So many times 1024 KiB.
    pub const fn mib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 20))
    }

    /// So many times 1024 MiB.
    pub const fn gib(count: u64) -> Self {
        Self(count.saturating_mul(1 << 30))
    }

    /// The number of bytes.
    pub const fn as_bytes(self) -> u64 {
        self.0
    }

    /// The number of bytes, as the length of a buffer.
    pub fn as_usize(self) -> usize {
        usize::try_from(self.0).unwrap_or(usize::MAX)
    }

    /// The size to one decimal place, for people.
    pub fn rounded(self) -> String {
        let power = (self.0.max(1).ilog2() as usize / 10).min(UNITS.len() - 1);
        let tenths = (u128::from(self.0) * 10) >> (10 * power);
        format!("{}.{}{}", tenths / 10, tenths % 10, UNITS[power]).replace(".0", "")
    }
}

/// A decimal number times `unit`, rounded down, with no floating point in between.
fn scale(number: &str, unit: u64) -> Option<u64> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits = format!("{whole}{fraction}");
    let digits: u128 = digits
        .parse()
        .ok()
        .filter(|_| digits.bytes().all(|byte| byte.is_ascii_digit()))?;
    let divisor = 10u128.checked_pow(u32::try_from(fraction.len()).ok()?)?;
    u64::try_from(digits.checked_mul(unit.into())? / divisor).ok()
}

impl FromStr for Size {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.trim().to_ascii_lowercase();
        let (number, unit) = lower.split_at(lower.find(char::is_alphabetic).unwrap_or(lower.len()));
        if unit.is_empty() && scale(number, 1).is_some() {
            return Err(Error::invalid(format!("{number} has no unit"))
                .fix(format!("write {number}m for MiB or {number}g for GiB")));
        }
        let spellings =
            |letter: char| ["", "b", "i", "ib"].map(|suffix| format!("{letter}{suffix}"));
        let prefixed = "kmgt"
            .chars()
            .position(|letter| spellings(letter).iter().any(|it| it == unit));
        let power = if unit == "b" {
            Some(0)
        } else {
            prefixed.map(|index| index + 1)
        };
        let bytes = power
            .and_then(|power| scale(number.trim(), 1 << (10 * power)))
            .filter(|bytes| *bytes <= LARGEST);
        bytes.map(Self).ok_or_else(|| {
            Error::invalid(format!("{text:?} is not a size of up to 1024 TiB"))
                .fix("write it like 512m or 1.5g")
        })
    }
}

impl fmt::Display for Size {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let power = if self.0 == 0 {
            0
        } else {
            (self.0.trailing_zeros() as usize / 10).min(UNITS.len() - 1)
        };
        write!(f, "{}{}", self.0 >> (10 * power), UNITS[power])
    }
}

/// A duration. As text: `500ms`, `90s` or `1h30m`.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Span(pub Duration);

impl From<Duration> for Span {
    fn from(duration: Duration) -> Self {
        Self(duration)
    }
}

impl FromStr for Span {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        napbox_protocol::duration::parse(text)
            .map(Self)
            .map_err(Error::invalid)
    }
}

impl fmt::Display for Span {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(
            &humantime::format_duration(self.0)
                .to_string()
                .replace(' ', ""),
        )
    }
}

/// A duration, or `off`. Off is longer than any duration.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Timeout {
    /// After this long.
    After(Duration),
    /// Never.
    Off,
}

impl Timeout {
    /// The duration, unless it is off.
    pub fn duration(self) -> Option<Duration> {
        if let Self::After(duration) = self {
            Some(duration)
        } else {
            None
        }
    }
}

impl From<Duration> for Timeout {
    fn from(duration: Duration) -> Self {
        Self::After(duration)
    }
}

impl FromStr for Timeout {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        if text.trim().eq_ignore_ascii_case("off") {
            Ok(Self::Off)
        } else {
            text.parse().map(|Span(it)| it.into())
        }
    }
}

impl fmt::Display for Timeout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Self::After(duration) = self {
            Span(*duration).fmt(f)
        } else {
            f.write_str("off")
        }
    }
}

as_text!(Size, Span, Timeout);
schema!(Size => |it| it.examples(["512m", "1.5GiB"]));
schema!(Span => |it| it.examples(["10s"]));
schema!(Timeout => |it| it.examples(["5m", "off"]));
schema!(Cpus => |it| it.schema_type(utoipa::openapi::Type::Number).minimum(Some(0.01)));

/// A share of the CPUs, to a thousandth of one. As text and in JSON: a number.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "f64", into = "f64")]
pub struct Cpus(u32);

impl Cpus {
    /// So many whole CPUs.
    pub const fn whole(count: u16) -> Self {
        Self(count as u32 * 1000)
    }

    /// Thousandths of a CPU.
    pub const fn millis(self) -> u32 {
        self.0
    }
}

impl FromStr for Cpus {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let millis = scale(text.trim(), 1000).and_then(|millis| u32::try_from(millis).ok());
        millis
            .filter(|millis| *millis >= 10)
            .map(Self)
            .ok_or_else(|| {
                Error::invalid(format!("{text:?} is not a number of CPUs"))
                    .fix("write 0.01 or more, like 0.5 or 2")
            })
    }
}

impl TryFrom<f64> for Cpus {
    type Error = Error;

    fn try_from(count: f64) -> Result<Self> {
        format!("{count:.3}").parse()
    }
}

impl From<Cpus> for f64 {
    fn from(cpus: Cpus) -> Self {
        Self::from(cpus.0) / 1000.0
    }
}

impl fmt::Display for Cpus {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f64::from(*self).fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_and_durations_take_any_spelling_but_need_a_unit() {
        for text in [
            "1.5G",
            "1536m",
            "1536MiB",
            " 1536 mb ",
            "1536Mi",
            "1572864K",
        ] {
            assert_eq!(text.parse(), Ok(Size::mib(1536)), "{text}");
        }
        assert_eq!(
            "1H30M".parse(),
            Ok(Timeout::After(Duration::from_secs(5400)))
        );
        assert_eq!("OFF".parse(), Ok(Timeout::Off));
        assert!(
            "512"
                .parse::<Size>()
                .unwrap_err()
                .to_string()
                .contains("512m")
        );
        assert!(
            "90".parse::<Span>()
                .unwrap_err()
                .to_string()
                .contains("90s")
        );
        for text in ["", "m", "-1m", "+1m", "1e3m", "1.2.3g", "9999999t", "1é"] {
            assert!(text.parse::<Size>().is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn what_is_printed_reads_back(count in 0..1u64 << 20, shift in 0..30u32, millis in 10..1u32 << 31) {
            let size = Size(count << shift);
            let span = Span(Duration::from_millis(u64::from(millis) * 100));
            prop_assert_eq!(size.to_string().parse(), Ok(size));
            prop_assert_eq!(span.to_string().parse(), Ok(span));
            prop_assert_eq!(Cpus::try_from(f64::from(Cpus(millis))), Ok(Cpus(millis)));
        }

        #[test]
        fn any_text_is_a_size_in_range_or_an_error(text in r"[0-9.]{0,45}\PC{0,3}") {
            prop_assert!(text.parse::<Size>().map_or(true, |size| size.0 <= LARGEST));
        }
    }
}
