//! What transports share to move data in bulk.

pub(super) mod credits;
pub(super) mod landing;
pub(super) mod slices;
