//! What any server says of itself.
