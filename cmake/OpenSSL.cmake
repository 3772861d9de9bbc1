# shoal_embed_openssl(TARGET [ARCHIVE...]): links a private copy of OpenSSL into TARGET, for its own
# objects and those of each ARCHIVE. Call it before target_link_libraries, so that OpenSSL's
# archives precede its shared libraries on the command line.
#
# A process may hold another OpenSSL or a BoringSSL, whose symbols would take precedence over those
# of a shared libssl. Loading the shared libraries would also slow the start of every local task.
option(SHOAL_EMBED_OPENSSL "Link OpenSSL's static libraries, with their symbols hidden" ON)
if(SHOAL_EMBED_OPENSSL)
  pkg_get_variable(openssl_directory libssl libdir)
  find_library(SHOAL_SSL_ARCHIVE libssl.a HINTS ${openssl_directory} REQUIRED)
  find_library(SHOAL_CRYPTO_ARCHIVE libcrypto.a HINTS ${openssl_directory} REQUIRED)
endif()

function(shoal_embed_openssl target)
  if(SHOAL_EMBED_OPENSSL)
    target_link_libraries(${target} PRIVATE ${ARGN} ${SHOAL_SSL_ARCHIVE} ${SHOAL_CRYPTO_ARCHIVE})
    # OpenSSL registers a destructor for each thread, so TARGET must never be unloaded.
    target_link_options(${target} PRIVATE
      LINKER:--exclude-libs,libssl.a:libcrypto.a LINKER:--as-needed LINKER:-z,nodelete)
  endif()
endfunction()
