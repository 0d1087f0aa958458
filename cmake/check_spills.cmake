# cmake -P check_spills.cmake -- nvcc ...
# Runs the compiler, and fails if a kernel for Hopper spills registers or has its wgmma serialised.

# The bytes that a kernel of these files may store, which they did when they were last timed.
set(allowed_chunks_sm90 16)
set(allowed_expand 12)
set(allowed_product_sm90 4)
set(allowed_route 8)
set(allowed_score 12)
set(allowed_steps 28)

math(EXPR last "${CMAKE_ARGC} - 1")
foreach(i RANGE 4 ${last})
  list(APPEND command "${CMAKE_ARGV${i}}")
endforeach()
execute_process(COMMAND ${command} -Xptxas=-v RESULT_VARIABLE status ERROR_VARIABLE report)
if(NOT status EQUAL 0 OR report MATCHES "Potential Performance Loss")
  message(FATAL_ERROR "${report}")
endif()

string(REGEX MATCH "([a-z0-9_]+)\\.cu;" source "${command};")
set(allowed "0${allowed_${CMAKE_MATCH_1}}")
string(REGEX MATCHALL "for 'sm_90a'\n[^\n]*\n[^\n]*" kernels "${report}")
foreach(kernel IN LISTS kernels)
  if(NOT kernel MATCHES "([0-9]+) bytes spill stores" OR CMAKE_MATCH_1 GREATER allowed)
    message(FATAL_ERROR "A kernel spills more registers than ${CMAKE_CURRENT_LIST_FILE} allows:\n${kernel}")
  endif()
endforeach()
