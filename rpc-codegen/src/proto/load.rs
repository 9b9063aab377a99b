//! Finds and parses `.proto` files.

use std::path::{Path, PathBuf};

use super::schema::{File, Schema};
use crate::Error;

pub(super) struct Loaded {
    pub(super) schema: Schema,
    /// The first file's package.
    pub(super) first_package: String,
    /// Every file that was read.
    pub(super) paths: Vec<PathBuf>,
}

/// Loads `files`, each of which is a path from `root` or from one of `includes`.
pub(super) fn load(root: &Path, files: &[PathBuf], includes: &[PathBuf]) -> Result<Loaded, Error> {
    // As with protoc, an include folder need not exist.
    let existing = includes
        .iter()
        .filter_map(|folder| root.join(folder).canonicalize().ok());
    let mut folders: Vec<PathBuf> = existing.collect();
    let names = files
        .iter()
        .map(|file| import_name(root, file, &mut folders));
    let names = names.collect::<Result<Vec<_>, _>>()?;

    let mut paths = Vec::new();
    let schema = Schema::link(&names, |name| {
        // The built-in files come first, because they match `prost_types`.
        if let Some(file) = File::well_known(name) {
            return Ok(Some(file));
        }
        let mut candidates = folders.iter().map(|folder| folder.join(name));
        let Some(path) = candidates.find(|path| path.is_file()) else {
            return Ok(None);
        };
        let bytes = std::fs::read(&path).map_err(|cause| Error::file("read", &path, cause))?;
        paths.push(path);
        File::parse(name, &bytes).map(Some)
    })?;
    let first = names
        .first()
        .and_then(|name| schema.pool.get_file_by_name(name));
    let first_package = first
        .map(|file| file.package_name().to_owned())
        .unwrap_or_default();
    Ok(Loaded {
        schema,
        first_package,
        paths,
    })
}

/// The name that other files import `file` by. If it is in none of `folders`, its own is added.
fn import_name(root: &Path, file: &Path, folders: &mut Vec<PathBuf>) -> Result<String, Error> {
    let bases = [root]
        .into_iter()
        .chain(folders.iter().map(PathBuf::as_path));
    let found = bases
        .map(|base| base.join(file))
        .find(|path| path.is_file());
    let Some(path) = found.and_then(|path| std::path::absolute(path).ok()) else {
        let start = if root == Path::new(".") {
            "current"
        } else {
            "crate's"
        };
        let cause = format!("there is no such file in the {start} folder or in an include folder");
        return Err(Error::file("find", file, cause));
    };
    // Only the folders are resolved, because a build system may have made each file a link.
    let within = |folder: &Path| {
        let base = path
            .ancestors()
            .find(|a| a.canonicalize().is_ok_and(|a| a == folder))?;
        path.strip_prefix(base).ok()
    };
    let name = match folders.iter().find_map(|folder| within(folder)) {
        Some(name) => name,
        None => {
            folders.extend(path.parent().and_then(|folder| folder.canonicalize().ok()));
            Path::new(path.file_name().unwrap_or_default())
        }
    };
    match folders
        .iter()
        .map(|folder| folder.join(name))
        .find(|path| path.is_file())
    {
        Some(first) if first.canonicalize().ok() != path.canonicalize().ok() => {
            let cause = format!(
                "{} would have the same import name; give one include folder that holds both",
                first.display()
            );
            Err(Error::file("load", file, cause))
        }
        _ => Ok(Vec::from_iter(name.iter().map(|part| part.to_string_lossy())).join("/")),
    }
}
