//! Keeping both ends of a long stream. The start shows what was run, and the end how it came out.

use std::collections::VecDeque;

/// The room that is kept for the line that marks the gap. Under a cap that lacks it, only the start
/// is kept.
const MARKER_ROOM: usize = 48;

/// What is known of a stream beyond its start.
#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub(super) struct Overflow {
    total: u64,
    /// The latest bytes, once the cap is passed.
    tail: Option<VecDeque<u8>>,
    tail_cap: usize,
    cap: usize,
}

impl Overflow {
    /// Adds `bytes` to `head` while they fit `cap`, and otherwise to the tail. Returns whether the
    /// cap is passed.
    pub fn push(&mut self, head: &mut Vec<u8>, bytes: &[u8], cap: usize) -> bool {
        self.total += bytes.len() as u64;
        let mut rest = bytes;
        if self.tail.is_none() {
            let (fitting, excess) = bytes.split_at(bytes.len().min(cap.saturating_sub(head.len())));
            head.extend_from_slice(fitting);
            if excess.is_empty() {
                return false;
            }
            rest = excess;
            let half = cap.saturating_sub(MARKER_ROOM) / 2;
            let head_cap = if half == 0 { cap } else { half };
            self.cap = cap;
            self.tail_cap = cap - head_cap;
            self.tail = Some(head.split_off(whole_characters(&head[..head_cap])).into());
        }
        if let Some(tail) = &mut self.tail {
            let rest = &rest[rest.len().saturating_sub(self.tail_cap)..];
            tail.drain(..(tail.len() + rest.len()).saturating_sub(self.tail_cap));
            tail.extend(rest);
        }
        true
    }

    pub fn append_to(self, head: &mut Vec<u8>) {
        let Some(mut tail) = self.tail.filter(|_| self.tail_cap > 0) else {
            return;
        };
        let marker = |kept: usize| {
            format!(
                "\n[... {} bytes left out ...]\n",
                self.total - (head.len() + kept) as u64
            )
        };
        let continues_a_character = |byte: &u8| byte & 0xc0 == 0x80;
        while head.len() + marker(tail.len()).len() + tail.len() > self.cap {
            tail.pop_front();
        }
        tail.drain(
            ..tail
                .iter()
                .take(3)
                .take_while(|byte| continues_a_character(byte))
                .count(),
        );
        let marker = marker(tail.len());
        head.extend(marker.bytes());
        head.append(&mut tail.into());
    }
}

/// The length of `bytes` without a last UTF-8 character that is not finished.
pub(crate) fn whole_characters(bytes: &[u8]) -> usize {
    let tail = bytes[bytes.len().saturating_sub(3)..]
        .utf8_chunks()
        .last()
        .map_or(&[][..], |chunk| chunk.invalid());
    let is_unfinished = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
    bytes.len() - if is_unfinished { tail.len() } else { 0 }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn both_ends_are_kept_within_the_cap_however_the_text_is_chunked(
            text in "[a€😀]{0,120}", chunk in 1..40usize, cap in 0..300usize,
        ) {
            let mut overflow = Overflow::default();
            let mut kept = Vec::new();
            for bytes in text.as_bytes().chunks(chunk) {
                overflow.push(&mut kept, bytes, cap);
            }
            overflow.append_to(&mut kept);
            let kept = String::from_utf8(kept).unwrap();
            prop_assert!(kept.len() <= cap);
            if text.len() <= cap {
                prop_assert_eq!(kept, text);
            } else if let [head, marker, tail] = kept.split('\n').collect::<Vec<_>>()[..] {
                prop_assert!(text.starts_with(head) && text.ends_with(tail) && tail.len() + 4 > (cap - MARKER_ROOM) / 2);
                prop_assert_eq!(marker, format!("[... {} bytes left out ...]", text.len() - head.len() - tail.len()));
            } else {
                prop_assert!(cap < MARKER_ROOM + 2 && text.starts_with(&kept) && kept.len() + 4 > cap);
            }
        }
    }
}
