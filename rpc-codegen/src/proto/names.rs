//! Refuses two protobuf names that would become one Rust name.

use std::collections::{HashMap, HashSet};

use heck::{ToSnakeCase, ToUpperCamelCase};
use prost_reflect::{
    Cardinality, DescriptorPool, EnumDescriptor, FieldDescriptor, FileDescriptor, Kind,
    MessageDescriptor,
};

use super::builder::Options;
use super::schema::{has_presence, place};
use super::service::module_stem;
use crate::Error;

/// Checks every file. With `nested`, packages are modules within one another.
pub(super) fn check(pool: &DescriptorPool, options: &Options, nested: bool) -> Result<(), Error> {
    let mut taken = HashMap::new();
    for file in pool.files() {
        Names {
            options,
            file,
            taken: &mut taken,
        }
        .file(nested)?;
    }
    Ok(())
}

/// An item of a `.proto` file.
#[derive(Clone)]
struct Owner {
    name: String,
    file: FileDescriptor,
    /// Its path in the file's descriptor.
    path: Vec<i32>,
}

/// The descriptor path of a file's `package` statement.
const PACKAGE: &[i32] = &[2];

impl Owner {
    fn place(&self) -> String {
        place(self.file.file_descriptor_proto(), &self.path)
    }
}

struct Names<'a> {
    options: &'a Options,
    file: FileDescriptor,
    /// The owner of each Rust name, by its scope and itself.
    taken: &'a mut HashMap<(String, String), Owner>,
}

impl Names<'_> {
    /// Gives `rust` in `scope` to the item called `name`, and returns the scope that this opens.
    fn claim(
        &mut self,
        scope: &str,
        rust: &str,
        name: &str,
        path: &[i32],
    ) -> Result<String, Error> {
        let owner = Owner {
            name: name.to_owned(),
            file: self.file.clone(),
            path: path.to_owned(),
        };
        // A descriptor set may hold any text.
        let is_plain = |c: char| c.is_ascii_alphanumeric() || c == '_' || c == '.';
        if rust.is_empty() || !name.chars().all(is_plain) {
            return Err(Error(format!(
                "{}: `{name}` needs a letter or a digit in its name, and nothing else but `_`",
                owner.place()
            )));
        }
        match self
            .taken
            .insert((scope.to_owned(), rust.to_owned()), owner.clone())
        {
            Some(other) if other.path != PACKAGE || path != PACKAGE => Err(Error(format!(
                "{}: `{name}` and `{}` ({}) both become `{rust}` in Rust; rename one of them",
                owner.place(),
                other.name,
                other.place(),
            ))),
            _ => Ok(format!("{scope}::{rust}")),
        }
    }

    fn file(&mut self, nested: bool) -> Result<(), Error> {
        let file = self.file.clone();
        let package = file.package_name();
        let mut scope = String::new();
        for part in package.split_terminator('.').map(str::to_snake_case) {
            if nested && !self.options.is_extern(package) {
                self.claim(&scope, &part, package, PACKAGE)?;
            }
            scope = format!("{scope}::{part}");
        }
        file.messages()
            .try_for_each(|message| self.message(&scope, &message))?;
        file.enums()
            .try_for_each(|enumeration| self.enumeration(&scope, &enumeration))?;
        for service in file.services() {
            let stem = module_stem(&service.name().to_upper_camel_case());
            for (wanted, side) in [
                (self.options.client, "client"),
                (self.options.server, "server"),
            ] {
                if !wanted {
                    continue;
                }
                let module = self.claim(
                    &scope,
                    &format!("{stem}_{side}"),
                    service.full_name(),
                    service.path(),
                )?;
                for method in service.methods() {
                    self.claim(
                        &module,
                        &method.name().to_snake_case(),
                        method.full_name(),
                        method.path(),
                    )?;
                }
            }
        }
        Ok(())
    }

    fn message(&mut self, scope: &str, message: &MessageDescriptor) -> Result<(), Error> {
        let (name, path) = (message.full_name(), message.path());
        if message.is_map_entry() || self.options.is_extern(name) {
            return Ok(());
        }
        let fields = self.claim(scope, &message.name().to_upper_camel_case(), name, path)?;
        for field in message.fields() {
            let (scope, rust) = match field
                .containing_oneof()
                .filter(|oneof| !oneof.is_synthetic())
            {
                Some(oneof) => (
                    oneof.full_name().to_owned(),
                    field.name().to_upper_camel_case(),
                ),
                None => (fields.clone(), field.name().to_snake_case()),
            };
            self.claim(&scope, &rust, field.full_name(), field.path())?;
            for method in accessors(&field).iter().filter(|_| scope == fields) {
                let (methods, method) = (format!("{fields}()"), format!("{method}{rust}"));
                self.claim(&methods, &method, field.full_name(), field.path())?;
            }
        }
        let mut has_module = message.child_enums().len() > 0;
        has_module |= message.child_messages().any(|child| !child.is_map_entry());
        for oneof in message.oneofs().filter(|oneof| !oneof.is_synthetic()) {
            self.claim(
                &fields,
                &oneof.name().to_snake_case(),
                oneof.full_name(),
                oneof.path(),
            )?;
            has_module = true;
        }
        if has_module {
            let module = self.claim(scope, &message.name().to_snake_case(), name, path)?;
            message
                .child_messages()
                .try_for_each(|child| self.message(&module, &child))?;
            message
                .child_enums()
                .try_for_each(|child| self.enumeration(&module, &child))?;
            let proto = message.descriptor_proto();
            let children = proto.nested_type.iter().map(|child| child.name());
            let children = children.chain(proto.enum_type.iter().map(|child| child.name()));
            let children: HashSet<_> = children.map(str::to_upper_camel_case).collect();
            for oneof in message.oneofs().filter(|oneof| !oneof.is_synthetic()) {
                let mut rust = oneof.name().to_upper_camel_case();
                if children.contains(&rust) {
                    rust += "OneOf";
                }
                self.claim(&module, &rust, oneof.full_name(), oneof.path())?;
            }
        }
        Ok(())
    }

    fn enumeration(&mut self, scope: &str, enumeration: &EnumDescriptor) -> Result<(), Error> {
        if self.options.is_extern(enumeration.full_name()) {
            return Ok(());
        }
        let prefix = enumeration.name().to_upper_camel_case();
        let variants = self.claim(scope, &prefix, enumeration.full_name(), enumeration.path())?;
        let mut values: Vec<_> = enumeration.values().collect();
        values.sort_by(|a, b| a.path().cmp(b.path()));
        // prost leaves out aliases, and drops the enum's name from the front of its values.
        let mut numbers = HashSet::new();
        for value in values.iter().filter(|value| numbers.insert(value.number())) {
            let whole = value.name().to_upper_camel_case();
            let short = whole
                .strip_prefix(&prefix)
                .filter(|rest| rest.starts_with(char::is_uppercase));
            self.claim(
                &variants,
                short.unwrap_or(&whole),
                value.full_name(),
                value.path(),
            )?;
        }
        Ok(())
    }
}

/// What prost puts before a field's name, for each method that it gives the field.
fn accessors(field: &FieldDescriptor) -> &'static [&'static str] {
    match (field.kind(), field.cardinality()) {
        (Kind::Message(entry), _) if field.is_map() => match entry.map_entry_value_field().kind() {
            Kind::Enum(_) => &["get_", "insert_"],
            _ => &[],
        },
        (Kind::Message(_), _) => &[],
        (Kind::Enum(_), Cardinality::Repeated) => &["", "push_"],
        (Kind::Enum(_), _) => &["", "set_"],
        (_, Cardinality::Optional) if has_presence(field) => &[""],
        _ => &[],
    }
}
