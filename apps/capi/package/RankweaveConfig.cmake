# Gives the targets Rankweave::rankweave and Rankweave::scalapack, and Rankweave_FORTRAN_MODULE, the module's source.
include(CMakeFindDependencyMacro)
find_dependency(MPI)
get_filename_component(_rankweave_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)
set(Rankweave_FORTRAN_MODULE "${_rankweave_prefix}/include/rankweave.f90")

if(NOT TARGET Rankweave::rankweave)
  add_library(Rankweave::rankweave SHARED IMPORTED)
  set_target_properties(Rankweave::rankweave PROPERTIES
    IMPORTED_LOCATION "${_rankweave_prefix}/lib/librankweave.so"
    INTERFACE_INCLUDE_DIRECTORIES "${_rankweave_prefix}/include"
    INTERFACE_LINK_LIBRARIES "$<TARGET_NAME_IF_EXISTS:MPI::MPI_C>;$<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>")
  # A program may call p?gemm only through ScaLAPACK's own routines, and the linker would then leave this out.
  add_library(Rankweave::scalapack INTERFACE IMPORTED)
  set_target_properties(Rankweave::scalapack PROPERTIES INTERFACE_LINK_LIBRARIES
    "-Wl,--push-state,--no-as-needed;${_rankweave_prefix}/lib/librankweave_scalapack.so;-Wl,--pop-state")
endif()
unset(_rankweave_prefix)
