//! Replacing secrets in a stream, wherever its chunks are cut.

use std::borrow::Cow;

pub struct Masker {
    /// Longest first, so that a secret that starts with another is masked whole.
    secrets: Vec<Vec<u8>>,
    /// The end of the stream so far, if it could be the start of a secret.
    held: Vec<u8>,
}

impl Masker {
    pub fn new(secrets: &[String]) -> Self {
        // A terminal turns each newline into CRLF.
        let forms = secrets
            .iter()
            .flat_map(|secret| [secret.clone(), secret.replace('\n', "\r\n")]);
        let mut secrets: Vec<Vec<u8>> = forms
            .filter(|form| !form.is_empty())
            .map(String::into_bytes)
            .collect();
        secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
        secrets.dedup();
        Self {
            secrets,
            held: Vec::new(),
        }
    }

    pub fn push<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        if self.secrets.is_empty() {
            return chunk.into();
        }
        self.held.extend_from_slice(chunk);
        self.release(true).into()
    }

    pub fn finish(&mut self) -> Vec<u8> {
        self.release(false)
    }

    fn release(&mut self, more_may_come: bool) -> Vec<u8> {
        let mut masked = Vec::with_capacity(self.held.len());
        let mut rest = &self.held[..];
        while let Some(first) = rest.first() {
            let could_be = |secret: &&Vec<u8>| {
                secret[0] == *first
                    && (rest.starts_with(secret) || (more_may_come && secret.starts_with(rest)))
            };
            let (shown, consumed) = match self.secrets.iter().find(could_be) {
                Some(secret) if secret.len() > rest.len() => break,
                Some(secret) => (&b"***"[..], secret.len()),
                None => (&rest[..1], 1),
            };
            masked.extend_from_slice(shown);
            rest = &rest[consumed..];
        }
        self.held = rest.to_vec();
        masked
    }
}

#[cfg(test)]
mod tests {
    use proptest::{collection::vec, prelude::*};

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]

        #[test]
        fn no_cut_changes_the_result(secrets in vec("[ab]{1,4}", 1..3), text in "[abc]{0,40}", step in 1usize..6) {
            let mask = |step: usize| {
                let mut masker = Masker::new(&secrets);
                let mut out: Vec<u8> = text.as_bytes().chunks(step).flat_map(|c| masker.push(c).into_owned()).collect();
                out.extend(masker.finish());
                String::from_utf8(out).unwrap()
            };
            prop_assert_eq!(mask(step), mask(100));
            prop_assert!(secrets.iter().all(|secret| !mask(step).contains(secret)));
            if let [only] = &secrets[..] {
                prop_assert_eq!(mask(step), text.replace(only, "***"));
            }
        }
    }
}
