//! The program that docs/tutorial.md builds, with its tests.

include!(concat!(env!("OUT_DIR"), "/tutorial.rs"));
