//! Finds what a wrong name was meant to be.

/// So many names may be shown when none of them is near.
const SHOWN: usize = 8;

/// The name that is fewest edits from `wrong`, if it looks like a slip of the hand.
pub(crate) fn nearest<'a, S: AsRef<str>>(wrong: &str, names: &'a [S]) -> Option<&'a str> {
    let (distance, name) = closest(wrong, names)?;
    (distance <= wrong.chars().count().div_ceil(3)).then_some(name)
}

fn closest<'a, S: AsRef<str>>(wrong: &str, names: &'a [S]) -> Option<(usize, &'a str)> {
    // No name is longer, and the time to compare two grows with the product of their lengths.
    let folded = |name: &str| format!("{name:.200}").to_lowercase();
    let wrong = folded(wrong);
    let distance = |name| (strsim::osa_distance(&wrong, &folded(name)), name);
    names.iter().map(AsRef::as_ref).map(distance).min()
}

/// What to tell someone who wrote `wrong` in place of one of `names`.
pub(crate) fn advice<S: AsRef<str>>(wrong: &str, names: &[S]) -> String {
    match (nearest(wrong, names), closest(wrong, names)) {
        (Some(name), _) => format!("did you mean `{name}`?"),
        (_, None) => "there are none".into(),
        (_, Some((_, name))) if names.len() > SHOWN => format!("the nearest is `{name}`"),
        _ => format!("expected {}", either(names)),
    }
}

/// The names as a choice: "`a` or `b`".
pub(crate) fn either<S: AsRef<str>>(names: &[S]) -> String {
    let quoted: Vec<_> = names.iter().map(|n| format!("`{}`", n.as_ref())).collect();
    quoted.join(" or ")
}
