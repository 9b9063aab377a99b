//! gRPC's server reflection, whose versions v1 and v1alpha have the same messages on the wire.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use tonic_reflection::pb::v1::server_reflection_request::MessageRequest as Question;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse as Answer;
use tonic_reflection::pb::{v1, v1alpha};

use super::descriptors::Descriptors;
use crate::memory::Body;
use crate::service::codec::Prost;
use crate::service::stub;
use crate::types::{Code, Method, Request, Response, Status};

static V1: Method = method("grpc.reflection.v1.ServerReflection");
static V1ALPHA: Method = method("grpc.reflection.v1alpha.ServerReflection");

const fn method(service: &'static str) -> Method {
    stub::method::<Prost>(service, "ServerReflectionInfo", true, true)
}

pub(crate) struct Reflection {
    services: BTreeSet<&'static str>,
    /// Services that were compiled apart may disagree about a name, so they are kept apart.
    sets: Vec<Descriptors>,
}

impl Reflection {
    /// Each version's method, with its descriptors.
    pub(crate) const VERSIONS: [(&Method, &[u8]); 2] = [
        (&V1, v1::FILE_DESCRIPTOR_SET),
        (&V1ALPHA, v1alpha::FILE_DESCRIPTOR_SET),
    ];

    /// Takes each service's name with its encoded `FileDescriptorSet`.
    pub(crate) fn new(described: &[(&'static str, &'static [u8])]) -> Result<Self, Status> {
        let mut seen = HashSet::new();
        let distinct = described.iter().filter(|(_, set)| seen.insert(*set));
        let sets = distinct.map(|(service, set)| {
            Descriptors::decode(set).map_err(|error| {
                Status::invalid_argument(format!("bad descriptors of {service}: {error}"))
            })
        });
        Ok(Self {
            sets: sets.collect::<Result<_, _>>()?,
            services: described.iter().map(|(service, _)| *service).collect(),
        })
    }

    pub(crate) async fn info(
        self: Arc<Self>,
        request: Request<Body>,
    ) -> Result<Response<Body>, Status> {
        let requests = stub::requests::<Prost, v1::ServerReflectionRequest>(request)?;
        let replies = requests.into_inner().convert(move |request| {
            let question = request.message_request.as_ref();
            let question = question.ok_or_else(|| Status::invalid_argument("no question"))?;
            let answer = self.answer(question).unwrap_or_else(|| {
                Answer::ErrorResponse(v1::ErrorResponse {
                    error_code: Code::NotFound.into(),
                    error_message: "the server has no such descriptor".into(),
                })
            });
            Ok(v1::ServerReflectionResponse {
                valid_host: request.host.clone(),
                original_request: Some(request),
                message_response: Some(answer),
            })
        });
        stub::respond_stream::<Prost, _>(Ok(Response::new(replies)))
    }

    fn answer(&self, question: &Question) -> Option<Answer> {
        let find = |file: &dyn Fn(&Descriptors) -> Option<&usize>| {
            (self.sets.iter()).find_map(|set| Some(set.with_imports(*file(set)?)))
        };
        let files = match question {
            Question::FileByFilename(name) => find(&|set| set.names.get(name)),
            Question::FileContainingSymbol(name) => find(&|set| set.symbols.get(name)),
            Question::FileContainingExtension(extension) => find(&|set| {
                let numbers = set.extensions.get(&extension.containing_type)?;
                numbers.get(&extension.extension_number)
            }),
            Question::AllExtensionNumbersOfType(name) => return self.extension_numbers(name),
            Question::ListServices(_) => {
                let names = self.services.iter().map(|name| name.to_string());
                let service = names.map(|name| v1::ServiceResponse { name }).collect();
                let list = v1::ListServiceResponse { service };
                return Some(Answer::ListServicesResponse(list));
            }
        };
        Some(Answer::FileDescriptorResponse(v1::FileDescriptorResponse {
            file_descriptor_proto: files?,
        }))
    }

    fn extension_numbers(&self, name: &str) -> Option<Answer> {
        let messages = self.sets.iter().filter_map(|set| set.extensions.get(name));
        messages.clone().next()?;
        let numbers: BTreeSet<_> = messages
            .flat_map(|numbers| numbers.keys().copied())
            .collect();
        let response = v1::ExtensionNumberResponse {
            base_type_name: name.into(),
            extension_number: numbers.into_iter().collect(),
        };
        Some(Answer::AllExtensionNumbersResponse(response))
    }
}
