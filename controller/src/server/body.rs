//! Reading a JSON body. The memory that it will take is charged before it is read.

use std::time::Duration;

use axum::extract::{FromRequest, Request};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use tokio::time::{Instant, timeout_at};

use super::{
    MAX_BODY,
    caller::Caller,
    http::{Answer, Failure, announced_length},
};
use crate::{Error, ErrorKind, Result, budget::Account};

/// How many times a body's bytes are held at the worst moment: as JSON, parsed, decoded, and packed
/// for the sandbox.
const COPIES: usize = 4;
/// A string, list or object takes far more parsed than as text, so their number is bounded too.
const MAX_VALUES: usize = 200_000;
const VALUE_COST: usize = 80;
/// A body gets this long, and a second for each 256 KiB that has arrived, as it holds memory
/// meanwhile.
const FIRST_BYTES_WITHIN: Duration = Duration::from_secs(20);
const SLOWEST_RATE: u64 = 256 << 10;
/// What is charged for a body of unknown length, until it turns out to be larger.
const SMALL_BODY: usize = 256 << 10;

/// A JSON body, whatever its content type says. An empty one is `{}`.
pub struct Body<T>(pub T);

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Body<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, _state: &S) -> Answer<Self> {
        let caller = request.extensions().get::<Caller>();
        let account = caller
            .map(|caller| caller.account.clone())
            .unwrap_or_default();
        // isol8 sends a file as a list of numbers, which its reader takes a byte at a time.
        let counts_numbers = !request.uri().path().starts_with("/execute");
        let bytes = read(request, &account).await?;
        let json = match bytes
            .strip_prefix("\u{feff}".as_bytes())
            .unwrap_or(&bytes)
            .trim_ascii()
        {
            [] => b"{}",
            json @ [b'{', ..] => json,
            _ => return Err(Error::invalid("the body is not a JSON object").into()),
        };
        let values = count_values(json, counts_numbers);
        if values > MAX_VALUES {
            let error = Error::new(
                ErrorKind::TooLarge,
                format!("the body holds over {MAX_VALUES} values"),
            );
            return Err(error.fix("pass such data in a file").into());
        }
        account.keep_only(COPIES * bytes.len() + VALUE_COST * values);
        Ok(Self(serde_json::from_slice(json).map_err(|error| {
            Error::invalid(format!("bad request: {error}"))
        })?))
    }
}

fn cost_of(length: usize) -> usize {
    COPIES * length + VALUE_COST * (length / 2).min(MAX_VALUES)
}

async fn read(request: Request, account: &Account) -> Result<Vec<u8>> {
    let most = MAX_BODY.as_usize();
    let too_large = || {
        Error::new(ErrorKind::TooLarge, format!("the body is over {MAX_BODY}"))
            .fix("upload large files by themselves")
    };
    let announced = announced_length(request.headers())
        .map(|length| usize::try_from(length).unwrap_or(usize::MAX));
    let mut charged = announced.unwrap_or(SMALL_BODY);
    if charged > most {
        return Err(too_large());
    }
    account.charge(cost_of(charged)).await?;
    let mut bytes = Vec::with_capacity(announced.unwrap_or(0));
    let mut chunks = request.into_body().into_data_stream();
    let mut began = Instant::now();
    loop {
        let deadline =
            began + FIRST_BYTES_WITHIN + Duration::from_secs(bytes.len() as u64 / SLOWEST_RATE);
        let next = timeout_at(
            deadline.min(Instant::now() + FIRST_BYTES_WITHIN),
            chunks.next(),
        )
        .await;
        let Some(chunk) = next.map_err(|_| Error::invalid("the body arrives too slowly"))? else {
            return Ok(bytes);
        };
        let chunk =
            chunk.map_err(|error| Error::invalid(format!("the body was cut short: {error}")))?;
        if bytes.len() + chunk.len() > most {
            return Err(too_large());
        }
        if bytes.len() + chunk.len() > charged {
            // Waiting while holding a part could leave every such request waiting for the others.
            account.keep_only(charged);
            account.charge(COPIES * most).await?;
            charged = most;
            began = Instant::now();
        }
        bytes.extend_from_slice(&chunk);
    }
}

/// About how many strings, lists and objects `json` holds, and with `counts_numbers` how many other
/// values too.
fn count_values(json: &[u8], counts_numbers: bool) -> usize {
    let mut count = 0;
    let mut bytes = json.iter();
    let mut follows_scalar = false;
    while let Some(byte) = bytes.next() {
        match byte {
            b'"' => {
                count += 1;
                while bytes.find(|byte| matches!(byte, b'"' | b'\\')) == Some(&b'\\') {
                    bytes.next();
                }
            }
            b'[' | b'{' => count += 1,
            b',' if follows_scalar && counts_numbers => count += 1,
            _ => {}
        }
        if !byte.is_ascii_whitespace() {
            follows_scalar = byte.is_ascii_alphanumeric();
        }
    }
    count
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #![proptest_config(crate::seeded())]
        #[test]
        fn what_strings_hold_is_not_counted(words in prop::collection::vec(r#"["\\\[{,a]{0,9}"#, 0..9), numbers in 1..9usize) {
            let json = serde_json::to_vec_pretty(&(&words, vec![7; numbers])).unwrap();
            prop_assert_eq!(count_values(&json, false), 3 + words.len());
            prop_assert_eq!(count_values(&json, true), 3 + words.len() + numbers - 1);
        }
    }
}
