//! `cp` against a server: a tree goes one file at a time.

use std::{
    fs,
    os::unix::fs::{MetadataExt, PermissionsExt},
    path::{Path, PathBuf},
};

use cap_fs_ext::DirExt;
use cap_std::fs::{Dir, Permissions};
use reqwest::{Method, RequestBuilder};

use super::{Remote, body_of, fetch, save, send};
use crate::{
    Entry, EntryKind, Result,
    error::Doing,
    sandbox::{
        Copier, Draft, Purpose, check_destination, copied_name, names_a_folder, open_folder, open_through,
        split,
    },
};

struct Files<'a>(&'a Remote, &'a str);

impl Files<'_> {
    fn request(&self, method: Method, route: &str, path: &Path) -> Result<RequestBuilder> {
        Ok(self.0.sandbox(method, self.1, route)?.query(&[("path", path)]))
    }

    async fn stat(&self, path: &Path) -> Result<Entry> {
        fetch(self.request(Method::GET, "/stat", path)?).await
    }

    async fn upload(&self, source: &Path, target: &Path) -> Result<()> {
        let metadata = source.symlink_metadata().doing("read", source)?;
        let mode = [("mode", metadata.mode() & 0o777)];
        if metadata.is_symlink() {
            send(
                self.request(Method::PUT, "/files", target)?
                    .query(&[("symlink", fs::read_link(source).doing("read", source)?)]),
            )
            .await?;
        } else if metadata.is_file() {
            send(self.request(Method::PUT, "/files", target)?.query(&mode).body(body_of(source).await?))
                .await?;
        } else if metadata.is_dir() {
            let is_new = self.stat(target).await.is_err();
            for entry in fs::read_dir(source).doing("read", source)? {
                let name = entry.doing("read", source)?.file_name();
                Box::pin(self.upload(&source.join(&name), &target.join(&name))).await?;
            }
            if is_new {
                send(self.request(Method::PUT, "/folders", target)?.query(&mode)).await?;
            }
        }
        Ok(())
    }

    /// Names come from the server, so all is written beneath a handle.
    async fn download(&self, source: &Path, entry: Entry, into: &Dir, name: &Path) -> Result<()> {
        let mode = fs::Permissions::from_mode(entry.mode & 0o777);
        match (entry.kind, entry.target) {
            (EntryKind::Symlink, Some(target)) => Copier { purpose: Purpose::Outbound, ..Copier::default() }
                .symlink(target.as_ref(), into, name)
                .doing("write", name),
            (EntryKind::File, _) => {
                let response = send(self.request(Method::GET, "/files", source)?).await?;
                let draft = Draft::new(into).doing("write", name)?;
                save(response, draft.file.try_clone().doing("write", name)?, name).await?;
                draft.file.set_permissions(mode).and_then(|()| draft.publish(name)).doing("write", name)
            }
            (EntryKind::Folder, _) => {
                let is_new = into.create_dir(name).is_ok();
                let folder = into.open_dir_nofollow(name).doing("write", name)?;
                for entry in fetch::<Vec<Entry>>(self.request(Method::GET, "/folders", source)?).await? {
                    let name = PathBuf::from(&entry.name);
                    Box::pin(self.download(&source.join(&name), entry, &folder, &name)).await?;
                }
                if is_new {
                    into.set_permissions(name, Permissions::from_std(mode)).doing("write", name)
                } else {
                    Ok(())
                }
            }
            _ => Ok(()),
        }
    }
}

pub async fn copy_in(remote: &Remote, name: &str, source: &Path, target: &Path) -> Result<()> {
    let files = Files(remote, name);
    if source.metadata().is_ok_and(|it| !it.is_file() && !it.is_dir()) {
        return send(files.request(Method::PUT, "/files", target)?.body(body_of(source).await?))
            .await
            .map(drop);
    }
    let real = source.canonicalize().doing("read", source)?;
    let into_folder =
        names_a_folder(target) || files.stat(target).await.is_ok_and(|entry| entry.kind == EntryKind::Folder);
    files.upload(&real, &if into_folder { target.join(copied_name(source)) } else { target.into() }).await
}

pub async fn copy_out(remote: &Remote, name: &str, source: &Path, target: &Path) -> Result<()> {
    let files = Files(remote, name);
    check_destination(target)?;
    let entry = files.stat(source).await?;
    if entry.kind == EntryKind::File
        && let Some(sink) = open_through(target)?
    {
        return save(send(files.request(Method::GET, "/files", source)?).await?, sink, target).await;
    }
    let (parent, name) =
        if names_a_folder(target) || target.is_dir() { (target, copied_name(source)) } else { split(target) };
    fs::create_dir_all(parent).doing("make", parent)?;
    files.download(source, entry, &open_folder(parent)?, name).await
}
