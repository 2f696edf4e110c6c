//! The verbs on checkpoints.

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
    sandbox::{Draft, open_folder, open_through, split},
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
                    [
                        it.tag.clone(),
                        it.sandbox.clone(),
                        it.spec.source.to_string(),
                        it.problem.as_ref().unwrap_or(&it.created_at).clone(),
                    ],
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
            let (folder, name) = split(&file);
            let draft = Draft::new(&open_folder(folder)?).doing("write", &file)?;
            backend.export(&tag, draft.file.try_clone().doing("write", &file)?).await?;
            draft.publish(name).doing("write", &file)?;
        }
    }
    Ok(())
}
