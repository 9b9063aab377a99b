//! The messages of `proto/bench.proto`, which every contender shares, and ringcall's stubs.

ringcall::include_proto!("bench");
