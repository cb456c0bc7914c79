! The Fortran module's own part of a product: ops from any string, and factors of any kind.
program factors
  use, intrinsic :: iso_c_binding
  use mpi
  use rankweave
  implicit none
  real(c_float), target :: a(2, 2) = reshape([1, 2, 3, 4], [2, 2]), c(2, 2) = 1
  character(8) :: ops = "xt"
  type(c_ptr) :: context
  type(rankweave_matrix) :: of_a, of_c
  integer :: error
  integer(c_int) :: moduli

  call mpi_init(error)
  if (rankweave_init(mpi_comm_world, context) /= RANKWEAVE_OK) error stop 1
  of_a = rankweave_matrix(data=c_loc(a), rows=2, cols=2, block_rows=2, block_cols=2, ld=2, type=RANKWEAVE_F32, &
                          grid_rows=1, grid_cols=1)
  of_c = of_a
  of_c%data = c_loc(c)
  if (rankweave_gemm(context, ops(2:2), merge("N", "T", error == 0), 0.5d0, of_a, of_a, 3, of_c) /= RANKWEAVE_OK) error stop 2
  if (.not. all(abs(c - 0.5*matmul(transpose(a), a) - 3) < 1e-6)) error stop 3
  if (rankweave_gemm(context, "N", "N", (1, 1), of_a, of_a, 0, of_c) /= RANKWEAVE_INVALID) error stop 4
  if (rankweave_gemm(context, "N", "N", 1, of_a, of_a, 0, of_a) /= RANKWEAVE_INVALID) error stop 5
  if (index(rankweave_error_message(), "overlaps") == 0) error stop 6
  if (rankweave_gemm_with(context, "N", "N", 1, of_a, of_a, 0, of_c, "method=int8") /= RANKWEAVE_OK) error stop 8
  if (rankweave_gemm_moduli(moduli) /= RANKWEAVE_OK .or. moduli /= 1) error stop 9
  if (rankweave_gemm_report() /= "int8, with 1 modulus" .or. .not. all(abs(c - matmul(a, a)) <= 0)) error stop 10
  c = 7
  if (rankweave_syrk(context, "U", "N", 2, of_a, 1, of_c, "") /= RANKWEAVE_OK) error stop 11
  if (.not. all(abs(c - reshape([27, 7, 35, 47], [2, 2])) <= 0)) error stop 12
  if (rankweave_symm(context, "L", "L", 1, of_a, of_a, 0, of_c, "") /= RANKWEAVE_OK) error stop 13
  if (.not. all(abs(c - reshape([5, 10, 11, 22], [2, 2])) <= 0)) error stop 14
  if (rankweave_destroy(context) /= RANKWEAVE_OK) error stop 7
  print "(a)", "passed"
  call mpi_finalize(error)
end program
