//! Finds the scope that a name such as `common.Tag` starts in, as protoc does: the innermost with a
//! `common` that the file can see. prost-reflect would take one from any file that it has loaded.

use std::collections::{HashMap, HashSet};

use prost_types::{
    DescriptorProto, EnumDescriptorProto, FieldDescriptorProto, FileDescriptorProto,
    UninterpretedOption,
};

/// For each file, the full names of its packages and of its items that hold others.
#[derive(Default)]
pub(super) struct Scopes(HashMap<String, HashSet<String>>);

impl Scopes {
    /// Notes the file's scopes, and writes each of its dotted names in full.
    pub(super) fn qualify(&mut self, file: &mut FileDescriptorProto, imports: &[String]) {
        let package = package(file);
        let mut own: HashSet<_> = outwards(&package).map(String::from).collect();
        own.extend(
            file.service
                .iter()
                .map(|s| format!("{package}.{}", s.name())),
        );
        own.extend(
            file.enum_type
                .iter()
                .map(|e| format!("{package}.{}", e.name())),
        );
        each_message(&package, &mut file.message_type, &mut |_, name, message| {
            own.extend(
                message
                    .enum_type
                    .iter()
                    .map(|e| format!("{name}.{}", e.name())),
            );
            own.insert(name.to_owned());
        });

        let visible: Vec<_> = imports
            .iter()
            .map(|name| &self.0[name])
            .chain([&own])
            .collect();
        let mut qualify = |scope: &str, name: &mut String| {
            let Some((first, _)) = name.split_once('.').filter(|(first, _)| !first.is_empty())
            else {
                return;
            };
            let holds_first = |scope: &&str| {
                let candidate = format!("{scope}.{first}");
                visible.iter().any(|scopes| scopes.contains(&candidate))
            };
            if let Some(scope) = outwards(scope).find(holds_first) {
                *name = format!("{scope}.{name}");
            }
        };
        each_type_name(file, &mut qualify);
        each_options(file, &mut |scope, options| {
            let parts = options.iter_mut().flat_map(|option| &mut option.name);
            parts.for_each(|part| qualify(scope, &mut part.name_part));
        });
        self.0.insert(file.name().to_owned(), own);
    }
}

/// The package after a dot, or nothing.
fn package(file: &FileDescriptorProto) -> String {
    match file.package() {
        "" => String::new(),
        package => format!(".{package}"),
    }
}

/// `.a.b`, then `.a`, then the root.
fn outwards(scope: &str) -> impl Iterator<Item = &str> {
    let outer = scope.rmatch_indices('.').map(|(at, _)| &scope[..at]);
    [scope].into_iter().chain(outer)
}

/// Visits messages at every depth, with the scope that each is in and its own.
pub(super) fn each_message(
    scope: &str,
    messages: &mut [DescriptorProto],
    visit: &mut impl FnMut(&str, &str, &mut DescriptorProto),
) {
    for message in messages {
        let name = format!("{scope}.{}", message.name());
        visit(scope, &name, message);
        each_message(&name, &mut message.nested_type, visit);
    }
}

/// Visits each use of a type, with its scope.
pub(super) fn each_type_name(
    file: &mut FileDescriptorProto,
    visit: &mut impl FnMut(&str, &mut String),
) {
    let package = package(file);
    for method in file
        .service
        .iter_mut()
        .flat_map(|service| &mut service.method)
    {
        let names = method.input_type.iter_mut().chain(&mut method.output_type);
        names.for_each(|name| visit(&package, name));
    }
    let mut fields = |scope: &str, fields: &mut [FieldDescriptorProto]| {
        let names = (fields.iter_mut()).flat_map(|f| f.type_name.iter_mut().chain(&mut f.extendee));
        names.for_each(|name| visit(scope, name));
    };
    fields(&package, &mut file.extension);
    each_message(
        &package,
        &mut file.message_type,
        &mut |_, scope, message| {
            fields(scope, &mut message.field);
            fields(scope, &mut message.extension);
        },
    );
}

/// Visits the options of each item, with the scope of their names.
pub(super) fn each_options(
    file: &mut FileDescriptorProto,
    visit: &mut impl FnMut(&str, &mut Vec<UninterpretedOption>),
) {
    macro_rules! visit {
        ($scope:expr, $($items:expr),*) => {$(
            for options in $items.into_iter().filter_map(|item| item.options.as_mut()) {
                visit($scope, &mut options.uninterpreted_option);
            }
        )*};
    }
    fn values(
        enums: &mut [EnumDescriptorProto],
    ) -> impl Iterator<Item = &mut prost_types::EnumValueDescriptorProto> {
        enums.iter_mut().flat_map(|item| &mut item.value)
    }

    let package = package(file);
    visit!(
        &package,
        [&mut *file],
        &mut file.extension,
        &mut file.service
    );
    visit!(&package, &mut file.enum_type, values(&mut file.enum_type));
    visit!(
        &package,
        file.service
            .iter_mut()
            .flat_map(|service| &mut service.method)
    );
    each_message(
        &package,
        &mut file.message_type,
        &mut |outer, scope, message| {
            visit!(outer, [&mut *message], &mut message.extension_range);
            visit!(
                scope,
                &mut message.field,
                &mut message.extension,
                &mut message.oneof_decl
            );
            visit!(
                scope,
                &mut message.enum_type,
                values(&mut message.enum_type)
            );
        },
    );
}
