//! Generates tonic's client and server, without a `.proto` file, which would need `protoc`.

use tonic_build::manual::{Builder, Method, Service};

fn main() {
    let method = |name, route, input, output| {
        let method =
            Method::builder().name(name).route_name(route).codec_path("tonic_prost::ProstCodec");
        method.input_type(format!("super::{input}")).output_type(format!("super::{output}")).build()
    };
    let service = Service::builder().package("bench").name("Grpc");
    let service = service
        .method(method("add", "Add", "Pair", "Sum"))
        .method(method("echo", "Echo", "Blob", "Blob"));
    Builder::new().compile(&[service.build()]);
}
