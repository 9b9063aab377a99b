//! Finds and parses `.proto` files.

use std::cell::RefCell;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use prost_reflect::DescriptorPool;
use protox::file::{ChainFileResolver, File, FileResolver, GoogleFileResolver};

use crate::Error;

pub(super) struct Loaded {
    /// The files and all that they import.
    pub(super) pool: DescriptorPool,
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

    let paths = Rc::default();
    let mut resolver = ChainFileResolver::new();
    // The built-in well-known files come first. They match `prost_types`, and a project's own copy
    // may be too new to parse.
    resolver.add(GoogleFileResolver::new());
    resolver.add(Folders {
        folders,
        paths: Rc::clone(&paths),
    });
    let mut compiler = protox::Compiler::with_file_resolver(resolver);
    compiler.open_files(&names).map_err(explain)?;

    let pool = compiler.descriptor_pool();
    let first = pool.files().find(|file| {
        names
            .first()
            .is_some_and(|name| name == Path::new(file.name()))
    });
    let first_package = first
        .map(|file| file.package_name().to_owned())
        .unwrap_or_default();
    Ok(Loaded {
        pool,
        first_package,
        paths: paths.take(),
    })
}

/// The name that other files import `file` by. If it is in none of `folders`, its own is added.
fn import_name(root: &Path, file: &Path, folders: &mut Vec<PathBuf>) -> Result<PathBuf, Error> {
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
        _ => Ok(name.to_owned()),
    }
}

fn explain(error: protox::Error) -> Error {
    // protox puts the file, line and column in `Debug`.
    let text = format!("{error:?}");
    let cure = if error.is_file_not_found() {
        "; add the folder that this path starts from to the includes"
    } else if error.is_parse() && text.contains("found 'edition'") {
        "; editions are not supported, so write `syntax = \"proto3\";` or `syntax = \"proto2\";`"
    } else {
        ""
    };
    Error(text + cure)
}

/// Looks for files in the include folders, and notes those that it reads.
struct Folders {
    folders: Vec<PathBuf>,
    paths: Rc<RefCell<Vec<PathBuf>>>,
}

impl FileResolver for Folders {
    fn open_file(&self, name: &str) -> Result<File, protox::Error> {
        let mut candidates = self.folders.iter().map(|folder| folder.join(name));
        let path = candidates.find(|path| path.is_file());
        let path = path.ok_or_else(|| protox::Error::file_not_found(name))?;
        let text = std::fs::read_to_string(&path);
        let text = text.map_err(|cause| protox::Error::new(Error::file("read", &path, cause)))?;
        self.paths.borrow_mut().push(path);
        // With lone carriage returns left in, the first comment would swallow the whole file.
        let text = text.replace("\r\n", "\n").replace('\r', "\n");
        File::from_source(name, text.trim_start_matches('\u{feff}'))
    }
}
