//! The verbs on checkpoints.

use std::fs;

use anstyle::Style;

use super::{
    arguments::CheckpointVerb,
    backend::Backend,
    console::{Console, plain},
    table::table,
};
use crate::{
    Checkpoint, Result,
    error::Doing,
    sandbox::{draft_name, open_through, split},
};

pub async fn dispatch(verb: CheckpointVerb, backend: &impl Backend, console: Console) -> Result<()> {
    let show = |checkpoint: Checkpoint| console.result(&checkpoint, || plain(&checkpoint.tag));
    match verb {
        CheckpointVerb::Create { name, tag } => show(backend.checkpoint(&name, &tag).await?),
        CheckpointVerb::Import { file, tag } => show(backend.import(&file, tag.as_deref()).await?),
        CheckpointVerb::Rm { tag } => {
            backend.remove_checkpoint(&tag).await.map(|()| console.result(&[&tag], || &tag))?
        }
        CheckpointVerb::Ls => {
            let all = backend.checkpoints().await?;
            let row = |it: &Checkpoint| {
                (
                    Style::new(),
                    [it.tag.clone(), it.sandbox.clone(), it.spec.source.to_string(), it.created_at.clone()],
                )
            };
            console.result(&all, || table(["TAG", "SANDBOX", "RUNTIME", "CREATED"], all.iter().map(row)));
        }
        CheckpointVerb::Export { tag, file } => {
            if let Some(sink) =
                open_through(if file.as_os_str() == "-" { "/dev/stdout".as_ref() } else { &file })?
            {
                return backend.export(&tag, sink).await;
            }
            // An older archive of that name stays until this one is whole.
            let draft = split(&file).0.join(draft_name());
            let exported = backend.export(&tag, fs::File::create(&draft).doing("write", &file)?).await;
            exported
                .and_then(|()| fs::rename(&draft, &file).doing("write", &file))
                .inspect_err(|_| drop(fs::remove_file(&draft)))?;
        }
    }
    Ok(())
}
