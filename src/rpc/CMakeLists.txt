target_sources(shoal_objects PRIVATE
  codec/device_name.c
  codec/table_spec.c
  codec/tensor_codec.c
  codec/zero_copy_codec.c
  framing/deframer.c
  framing/headers.c
  framing/slice_buffer.c
  grpc/call.c
  grpc/call_receive.c
  grpc/call_retry.c
  grpc/call_send.c
  grpc/channel.c
  grpc/http2_connection.c
  grpc/http2_session.c
  grpc/message_admission.c
  grpc/output_gate.c
  grpc/request_pipeline.c
  grpc/rpc_context.c
  grpc/service.c
  net/address.c
  net/backoff.c
  net/interfaces.c
  net/listener.c
  net/loop.c
  net/resolve.c
  net/socket.c
  net/socket_table.c
  net/timeout.c
  protobuf/unpack.c
  tls/ciphertext.c
  tls/detector.c
  tls/job_servers.c
  tls/policy.c
  tls/psk.c
  tls/session.c)

# Distributions backport these options, so they are detected by symbol and not by version.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES PkgConfig::shoal_dependencies)
function(shoal_check_nghttp2 option macro)
  check_symbol_exists(nghttp2_option_set_${option} nghttp2/nghttp2.h ${macro})
  if(${macro})
    set_property(SOURCE grpc/http2_session.c TARGET_DIRECTORY shoal_objects
      APPEND PROPERTY COMPILE_DEFINITIONS ${macro})
  endif()
endfunction()
shoal_check_nghttp2(no_rfc9113_leading_and_trailing_ws_validation SHOAL_HAVE_NGHTTP2_SPACE_CHECK)
shoal_check_nghttp2(stream_reset_rate_limit SHOAL_HAVE_NGHTTP2_RESET_LIMIT)
shoal_check_nghttp2(glitch_rate_limit SHOAL_HAVE_NGHTTP2_GLITCH_LIMIT)
