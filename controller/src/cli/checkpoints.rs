//! The verbs on checkpoints.

use std::{fs::File, path::Path};

use anstyle::Style;

use super::{
    arguments::CheckpointVerb,
    console::{Console, plain},
    table::{Row, table},
};
use crate::{Checkpoint, Result, error::Doing, files, service::Service, streams};

pub async fn dispatch(verb: CheckpointVerb, service: &dyn Service, console: Console) -> Result<()> {
    let show = |checkpoint: Checkpoint| console.result(&checkpoint, || plain(&checkpoint.tag));
    match verb {
        CheckpointVerb::Create { name, tag } => show(service.checkpoint(&name, &tag).await?),
        CheckpointVerb::Import { file, tag } => {
            let archive = streams::from_reader(
                File::open(&file).doing("read", &file)?,
                format!("read {}", file.display()),
            );
            show(service.import(archive, tag.as_deref()).await?);
        }
        CheckpointVerb::Rm { tag } => {
            service.remove_checkpoint(&tag).await?;
            console.result(&[&tag], || &tag);
        }
        CheckpointVerb::Ls => {
            let all = service.checkpoints().await?;
            console.result(&all, || {
                table(
                    ["TAG", "SANDBOX", "RUNTIME", "CREATED"],
                    all.iter().map(row),
                )
            });
        }
        CheckpointVerb::Export { tag, file } => {
            let path = if file == Path::new("-") {
                Path::new("/dev/stdout")
            } else {
                &file
            };
            files::save(service.export(&tag).await?, path).await?;
        }
    }
    Ok(())
}

fn row(checkpoint: &Checkpoint) -> Row<4> {
    let Checkpoint {
        tag,
        sandbox,
        spec,
        created_at,
        problem,
    } = checkpoint;
    let created = problem.as_ref().unwrap_or(created_at);
    Row {
        style: Style::new(),
        cells: [
            tag.clone(),
            sandbox.clone(),
            spec.source.to_string(),
            created.clone(),
        ],
    }
}
