//! With the feature `ucx`, links the system's UCX and makes bindings from its headers.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "ucx")]
    bind_ucx();
}

#[cfg(feature = "ucx")]
fn bind_ucx() {
    const HEADERS: &str = "
        #include <ucp/api/ucp.h>
        #include <ucm/api/ucm.h>
        #include <ucs/config/global_opts.h>";
    const ITEMS: [&str; 7] = [
        "ucp_(init_version|cleanup|config_(read|modify|release)|mem_(map|unmap)|request_(check_status|free))",
        "ucp_worker_(create|destroy|progress|arm|get_efd|query|release_address|set_am_recv_handler)",
        "ucp_ep_(create|close_nbx|flush_nbx|print_info|rkey_unpack)|ucp_rkey_(pack|buffer_release|destroy)",
        "ucp_am_(send_nbx|recv_data_nbx|data_release)|ucp_(get|put|atomic_op)_nbx",
        "ucp_(params_field|feature|(worker|ep|mem_map)_params_field|worker_attr_field|op_attr_t)",
        "ucp_(am_(handler_param_field|cb_flags|recv_attr_t)|send_am_flags|ep_close_flags_t|dt_type)",
        "UCP_API_M..OR|ucs_status_string|ucs_log_level_t|ucm_global_opts",
    ];

    let ucx = pkg_config::Config::new()
        .atleast_version("1.13")
        .probe("ucx");
    let ucx = ucx.unwrap_or_else(|error| {
        panic!("the feature `ucx` needs UCX 1.13 or newer (Debian: libucx-dev): {error}")
    });
    let includes = ucx.include_paths.iter();
    let out = std::env::var("OUT_DIR").expect("Cargo sets it");
    bindgen::builder()
        .header_contents("ucx.h", HEADERS)
        .clang_args(includes.map(|path| format!("-I{}", path.display())))
        .allowlist_item(ITEMS.join("|"))
        .opaque_type("_IO_FILE")
        .prepend_enum_name(false)
        .derive_default(true)
        .generate_comments(false)
        .layout_tests(false)
        .rust_edition(bindgen::RustEdition::Edition2024)
        .parse_callbacks(Box::new(
            bindgen::CargoCallbacks::new().rerun_on_header_files(false),
        ))
        .generate()
        .expect("cannot read UCX's headers")
        .write_to_file(format!("{out}/ucx.rs"))
        .expect("cannot write the bindings");
}
