//! gRPC's server reflection, whose versions v1 and v1alpha have the same messages on the wire.

use std::collections::{BTreeSet, HashSet};
use std::sync::Arc;

use prost_reflect::{DescriptorPool, FileDescriptor};
use tonic_reflection::pb::v1::server_reflection_request::MessageRequest as Question;
use tonic_reflection::pb::v1::server_reflection_response::MessageResponse as Answer;
use tonic_reflection::pb::{v1, v1alpha};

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
    pools: Vec<DescriptorPool>,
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
        let pools = distinct.map(|(service, set)| {
            DescriptorPool::decode(*set).map_err(|error| {
                Status::invalid_argument(format!("bad descriptors of {service}: {error}"))
            })
        });
        Ok(Self {
            pools: pools.collect::<Result<_, _>>()?,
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
        let mut pools = self.pools.iter();
        let file = match question {
            Question::FileByFilename(name) => pools.find_map(|pool| pool.get_file_by_name(name)),
            Question::FileContainingSymbol(name) => pools.find_map(|pool| {
                // A method, a field or a value is found through what holds it.
                definer(pool, name).or_else(|| member_definer(pool, name))
            }),
            Question::FileContainingExtension(extension) => pools.find_map(|pool| {
                let message = pool.get_message_by_name(&extension.containing_type)?;
                let number = extension.extension_number.try_into().ok()?;
                Some(message.get_extension(number)?.parent_file())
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
            file_descriptor_proto: with_imports(file?),
        }))
    }

    fn extension_numbers(&self, name: &str) -> Option<Answer> {
        let pools = self.pools.iter();
        let messages: Vec<_> = pools.flat_map(|p| p.get_message_by_name(name)).collect();
        let extensions = messages.iter().flat_map(|message| message.extensions());
        let numbers: BTreeSet<_> = extensions.map(|field| field.number() as i32).collect();
        let response = v1::ExtensionNumberResponse {
            base_type_name: messages.first()?.full_name().into(),
            extension_number: numbers.into_iter().collect(),
        };
        Some(Answer::AllExtensionNumbersResponse(response))
    }
}

fn definer(pool: &DescriptorPool, name: &str) -> Option<FileDescriptor> {
    (pool.get_service_by_name(name).map(|s| s.parent_file()))
        .or_else(|| Some(pool.get_message_by_name(name)?.parent_file()))
        .or_else(|| Some(pool.get_enum_by_name(name)?.parent_file()))
        .or_else(|| Some(pool.get_extension_by_name(name)?.parent_file()))
}

fn member_definer(pool: &DescriptorPool, name: &str) -> Option<FileDescriptor> {
    let (holder, member) = name.rsplit_once('.')?;
    let service = pool.get_service_by_name(holder);
    let message = pool.get_message_by_name(holder);
    let values = pool.get_enum_by_name(holder);
    let found = service.is_some_and(|s| s.methods().any(|method| method.name() == member))
        || message.is_some_and(|message| message.get_field_by_name(member).is_some())
        || values.is_some_and(|values| values.get_value_by_name(member).is_some());
    definer(pool, holder).filter(|_| found)
}

/// The file, and then all that it imports, encoded.
fn with_imports(file: FileDescriptor) -> Vec<Vec<u8>> {
    let (mut encoded, mut seen, mut waiting) = (Vec::new(), HashSet::new(), vec![file]);
    while let Some(file) = waiting.pop() {
        if seen.insert(file.name().to_owned()) {
            encoded.push(file.encode_to_vec());
            waiting.extend(file.dependencies());
        }
    }
    encoded
}
