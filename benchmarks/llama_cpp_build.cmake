# Shortens llama.cpp's build, by not optimising what no workload runs: images, templates, tools and downloads.
function(spare_unused_code)
    target_compile_options(mtmd PRIVATE -O0)
    file(GLOB_RECURSE unused "${CMAKE_SOURCE_DIR}/common/*.cpp" "${CMAKE_SOURCE_DIR}/tools/server/*.cpp")
    list(FILTER unused INCLUDE REGEX
        "/common/(arg|chat|download|hf-cache|jinja|json-schema|parsers|peg|preset)|/server-(chat|connect|decision|mcp|models|realtime|tools)")
    set_source_files_properties(${unused} TARGET_DIRECTORY llama-common server-context PROPERTIES COMPILE_OPTIONS -O0)
endfunction()

cmake_language(DEFER DIRECTORY "${CMAKE_SOURCE_DIR}" CALL spare_unused_code)
