//! The file of `--output`, which a reader never finds half written.

use std::{
    fs::{self, File, Permissions},
    io::{self, Write},
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
};

use anyhow::Context;
use tempfile::NamedTempFile;

use crate::model::printable;

pub struct ReportFile {
    path: PathBuf,
    /// Open from the start for a device or a pipe, which cannot be replaced; else from the first write.
    open: Option<File>,
}

impl ReportFile {
    /// Checks now that the file can be written, and leaves what it holds until there is something to replace it.
    pub fn prepare(path: &Path) -> anyhow::Result<Self> {
        let prepared = || {
            // Writing through a symbolic link must not replace the link.
            let mut file = Self { path: fs::canonicalize(path).unwrap_or(path.into()), open: None };
            match File::options().append(true).open(path) {
                Ok(existing) if !existing.metadata()?.is_file() || path.starts_with("/dev") => {
                    file.open = Some(existing)
                }
                Err(error)
                    if error.kind() != io::ErrorKind::NotFound
                        || path.as_os_str().as_encoded_bytes().ends_with(b"/") =>
                {
                    return Err(error);
                }
                _ => drop(file.temporary()?),
            }
            Ok(file)
        };
        prepared().with_context(|| cannot_write(path))
    }

    /// The first write replaces the file in one step. Each later one is appended whole, or not at all.
    pub fn write(&mut self, text: &str) -> anyhow::Result<()> {
        let mut written = || {
            if let Some(file) = &mut self.open {
                let length = file.metadata()?.len();
                return file.write_all(text.as_bytes()).inspect_err(|_| drop(file.set_len(length)));
            }
            let mut temporary = self.temporary()?;
            temporary.write_all(text.as_bytes())?;
            temporary.as_file().sync_data()?;
            self.open = Some(temporary.persist(&self.path)?);
            Ok(())
        };
        written().with_context(|| cannot_write(&self.path))
    }

    fn temporary(&self) -> io::Result<NamedTempFile> {
        let permissions =
            fs::metadata(&self.path).map_or(Permissions::from_mode(0o666), |existing| existing.permissions());
        let folder = self.path.parent().ok_or(io::ErrorKind::NotFound)?;
        let folder = if folder.as_os_str().is_empty() { Path::new(".") } else { folder };
        fs::metadata(folder)?;
        tempfile::Builder::new().prefix(".mcast-probe").permissions(permissions).tempfile_in(folder)
    }
}

fn cannot_write(path: &Path) -> String {
    format!(
        "cannot write {} (give --output a file in a folder that you may write to)",
        printable(&path.to_string_lossy())
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keeps_the_old_file_until_the_first_write_and_follows_links() {
        let folder = tempfile::tempdir().unwrap();
        let (target, link) = (folder.path().join("run.json"), folder.path().join("latest.json"));
        fs::write(&target, "old\n").unwrap();
        std::os::unix::fs::symlink(&target, &link).unwrap();
        let mut file = ReportFile::prepare(&link).unwrap();
        assert_eq!(fs::read_to_string(&target).unwrap(), "old\n");
        file.write("one\n").unwrap();
        file.write("two\n").unwrap();
        assert_eq!(fs::read_to_string(&target).unwrap(), "one\ntwo\n");
        assert!(link.is_symlink());
        assert_eq!(fs::read_dir(folder.path()).unwrap().count(), 2);
    }

    #[test]
    fn refuses_a_folder_and_a_missing_one() {
        let folder = tempfile::tempdir().unwrap();
        for path in
            [folder.path().into(), folder.path().join("missing/run.json"), folder.path().join("new/"), PathBuf::new()]
        {
            assert!(ReportFile::prepare(&path).is_err(), "{path:?}");
        }
    }
}
