//! A command's recent output. Both streams share one run of offsets, in the order of arrival.

use std::collections::VecDeque;

use napbox_protocol::journal::Stream;
use serde_bytes::ByteBuf;

const CAPACITY: usize = 1 << 20;
/// Streams that alternate byte by byte would otherwise cost far more in bookkeeping than in bytes.
const MAX_RUNS: usize = 1 << 14;

#[derive(Default)]
pub struct Ring {
    bytes: VecDeque<u8>,
    /// Each stretch of one stream, by the offset of its end.
    runs: VecDeque<(u64, Stream)>,
    start: u64,
}

impl Ring {
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.bytes.len() as u64
    }

    /// Adds `bytes`, dropping the oldest to make room, but none at or after `keep_from`.
    pub fn push(&mut self, stream: Stream, bytes: &[u8], keep_from: Option<u64>) {
        if bytes.is_empty() {
            return;
        }
        let end = self.end() + bytes.len() as u64;
        let by_runs = self
            .runs
            .front()
            .filter(|_| self.runs.len() >= MAX_RUNS)
            .map_or(0, |(end, _)| *end);
        let start = end
            .saturating_sub(CAPACITY as u64)
            .max(by_runs)
            .min(keep_from.unwrap_or(u64::MAX));
        let start = start.clamp(self.start, self.end());
        self.bytes.drain(..self.index(start));
        self.start = start;
        self.bytes.extend(bytes);
        while self.runs.front().is_some_and(|(end, _)| *end <= start) {
            self.runs.pop_front();
        }
        match self.runs.back_mut() {
            Some((last_end, last)) if *last == stream => *last_end = end,
            _ => self.runs.push_back((end, stream)),
        }
    }

    /// Between one and `most` bytes of one stream. `offset` must be in the ring.
    pub fn read(&self, offset: u64, most: usize) -> (Stream, &[u8]) {
        let (run_end, stream) = self.runs[self.runs.partition_point(|(end, _)| *end <= offset)];
        let (front, back) = self.bytes.as_slices();
        let index = self.index(offset);
        let rest = if index < front.len() {
            &front[index..]
        } else {
            &back[index - front.len()..]
        };
        (
            stream,
            &rest[..rest.len().min(most).min(self.index(run_end) - index)],
        )
    }

    pub fn runs(&self) -> Vec<(Stream, ByteBuf)> {
        let mut runs = Vec::new();
        let mut offset = self.start;
        while offset < self.end() {
            let (stream, bytes) = self.read(offset, usize::MAX);
            runs.push((stream, ByteBuf::from(bytes)));
            offset += bytes.len() as u64;
        }
        runs
    }

    fn index(&self, offset: u64) -> usize {
        usize::try_from(offset - self.start).unwrap_or(usize::MAX)
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(ProptestConfig { cases: 16, ..crate::seeded() })]

        #[test]
        fn holds_the_tail_of_all_that_was_written(writes in vec((any::<bool>(), 0..200_000usize), 1..16)) {
            let mut ring = Ring::default();
            let mut written = Vec::new();
            for (fill, (is_error, length)) in (0u8..).zip(writes) {
                let stream = if is_error { Stream::Stderr } else { Stream::Stdout };
                ring.push(stream, &vec![fill; length], None);
                written.extend(vec![(stream, fill); length]);
            }
            let held: Vec<_> =
                ring.runs().into_iter().flat_map(|(stream, run)| run.into_iter().map(move |b| (stream, b))).collect();
            prop_assert_eq!(ring.end(), written.len() as u64);
            prop_assert!(held == written[written.len().saturating_sub(CAPACITY)..]);
        }
    }
}
