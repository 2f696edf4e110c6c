//! Results as a model can best use them: short, and with pictures as images.

use base64::{Engine, prelude::BASE64_STANDARD};
use rmcp::model::{CallToolResult, ContentBlock};
use tokio::io::AsyncReadExt;

use crate::{Entry, EntryKind, Files, Ran, Result, Size, error::Doing, link::whole_characters};

/// How much of each stream is kept, from both its ends.
pub const COLLECTED: Size = Size::bytes(SHOWN as u64);
/// About 4,000 tokens.
const SHOWN: usize = 16_000;
/// The most that models accept.
const MAX_IMAGE: usize = 3_750_000;
const MAX_SIDE: usize = 8000;
const MAX_FILES: usize = 10;

pub type Blocks = Vec<ContentBlock>;

/// A failure is a result too, so that the model can read it and try another way.
pub fn result(blocks: Result<Blocks>) -> CallToolResult {
    blocks.map_or_else(
        |error| CallToolResult::error(text(cut(&error.to_string()))),
        CallToolResult::success,
    )
}

pub fn text(text: String) -> Blocks {
    vec![ContentBlock::text(text)]
}

/// Keeps the start and the end, where the command and its error usually are.
fn cut(text: &str) -> String {
    if text.len() <= SHOWN {
        return text.into();
    }
    let head = &text[..whole_characters(&text.as_bytes()[..SHOWN / 2])];
    let tail = &text[whole_characters(&text.as_bytes()[..text.len() - SHOWN / 2])..];
    let head = head.rsplit_once('\n').map_or(head, |it| it.0);
    let tail = tail.trim_end().split_once('\n').map_or(tail, |it| it.1);
    format!(
        "{head}\n[{} bytes left out; write long output to a file and read that in parts]\n{tail}",
        text.len() - head.len() - tail.len()
    )
}

fn picture(bytes: &[u8]) -> Option<ContentBlock> {
    let kind = match bytes {
        [0x89, b'P', b'N', b'G', ..] => "png",
        [0xff, 0xd8, 0xff, ..] => "jpeg",
        [b'G', b'I', b'F', b'8', ..] => "gif",
        [
            b'R',
            b'I',
            b'F',
            b'F',
            _,
            _,
            _,
            _,
            b'W',
            b'E',
            b'B',
            b'P',
            ..,
        ] => "webp",
        _ => return None,
    };
    let Ok(size) = imagesize::blob_size(bytes) else {
        return Some(ContentBlock::text(format!(
            "A {kind} picture that is damaged."
        )));
    };
    if size.width.max(size.height) > MAX_SIDE {
        let imagesize::ImageSize { width, height } = size;
        let advice = format!("scale or cut it to {MAX_SIDE} on each side to see it");
        return Some(ContentBlock::text(format!(
            "A {kind} picture of {width} by {height} pixels; {advice}."
        )));
    }
    Some(match bytes.len() {
        ..=MAX_IMAGE => ContentBlock::image(BASE64_STANDARD.encode(bytes), format!("image/{kind}")),
        _ => ContentBlock::text(format!(
            "A {kind} picture of over {MAX_IMAGE} bytes; scale it down to see it."
        )),
    })
}

fn binary(bytes: &[u8]) -> Option<ContentBlock> {
    picture(bytes).or_else(|| {
        bytes
            .iter()
            .take(SHOWN)
            .any(|byte| *byte == 0)
            .then(|| ContentBlock::text("A binary file."))
    })
}

pub fn ran(Ran { output, fetched }: &Ran, warnings: &[String]) -> Blocks {
    let streams = [
        ("stdout", output.stdout_text()),
        ("stderr", output.stderr_text()),
    ];
    let mut parts = vec![format!("exit code {}", output.exit.exit_code)];
    parts.extend(
        output
            .exit
            .explanation()
            .map(|it| it.split(';').next().unwrap_or(it).to_owned()),
    );
    parts.extend(
        streams
            .iter()
            .filter(|(_, text)| !text.is_empty())
            .map(|(name, text)| format!("{name}:\n{}", text.trim_end())),
    );

    parts.extend(
        output
            .exit
            .output_open
            .then(|| "A process lives on; what it writes from now on is not shown.".into()),
    );
    parts.extend(
        warnings
            .iter()
            .map(|warning| warning.replace("add --allow", "add to allow_hosts:")),
    );
    parts.extend(
        fetched
            .missing
            .iter()
            .map(|(path, reason)| format!("{path} is missing: {reason}")),
    );
    parts.extend((fetched.files.len() > MAX_FILES).then(|| {
        format!(
            "Only {MAX_FILES} of {} files are shown.",
            fetched.files.len()
        )
    }));
    let files = fetched
        .files
        .iter()
        .take(MAX_FILES)
        .flat_map(|(path, bytes)| {
            [
                ContentBlock::text(format!("{path}:")),
                binary(bytes)
                    .unwrap_or_else(|| ContentBlock::text(cut(&String::from_utf8_lossy(bytes)))),
            ]
        });
    text(parts.join("\n")).into_iter().chain(files).collect()
}

pub async fn file(files: &Files, path: &str, offset: u64) -> Result<Blocks> {
    let mut bytes = Vec::new();
    let mut start = files.reader(path, offset).await?.take(MAX_IMAGE as u64 + 1);
    start
        .read_to_end(&mut bytes)
        .await
        .doing("read", path.as_ref())?;
    if let Some(block) = binary(&bytes) {
        return Ok(vec![block]);
    }
    let shown = if bytes.len() > SHOWN {
        whole_characters(&bytes[..SHOWN])
    } else {
        bytes.len()
    };
    let more = if shown < bytes.len() {
        format!(
            "\n[There is more; read on with offset {}]",
            offset + shown as u64
        )
    } else {
        String::new()
    };
    Ok(text(format!(
        "{}{more}",
        String::from_utf8_lossy(&bytes[..shown])
    )))
}

pub fn listing(entries: &[Entry], if_none: &str) -> Blocks {
    let line = |entry: &Entry| match (entry.kind, &entry.target) {
        (EntryKind::Folder, _) => format!("{}/", entry.path),
        (_, Some(target)) => format!("{} -> {target}", entry.path),
        _ => format!("{} ({} bytes)", entry.path, entry.size),
    };
    text(if entries.is_empty() {
        if_none.into()
    } else {
        cut(&entries.iter().map(line).collect::<Vec<_>>().join("\n"))
    })
}
