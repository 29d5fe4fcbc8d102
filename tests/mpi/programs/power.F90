! Power iteration on a dense matrix, and then the other kinds of call. The argument is the number of steps.
! Compile it with -DBINDING=77 for mpif.h, 90 for the mpi module, or 2008 for mpi_f08.
program power
#if BINDING == 2008
   use mpi_f08
#define HANDLE(kind) type(kind)
#else
#if BINDING == 90
   use mpi
#endif
#define HANDLE(kind) integer
#endif
#if defined(OPEN_MPI_4) && BINDING == 2008
   use mpi_f08_ext
#endif
   implicit none
#if BINDING == 77
   include 'mpif.h'
#endif
#ifdef OPEN_MPI_4
#define MPI_Allgatherv_init MPIX_Allgatherv_init
#endif
   integer, parameter :: n = 131072, columns = 12
   double precision, allocatable :: a(:, :)
   double precision, asynchronous :: y(n), norm(1), joined(64), own(1)
   double precision :: x(columns)
   integer, asynchronous :: token(1), mine(1), counts(64), offsets(64), grid(2, 5)
   complex(kind(1d0)) :: z(1)
   logical :: flags(2), done
   integer :: rank, ranks, steps, step, i, j, e
   character(16) :: word
   HANDLE(MPI_Comm) :: comm
   HANDLE(MPI_Request) :: requests(3), again

   call MPI_Init(e)
   call MPI_Comm_dup(MPI_COMM_WORLD, comm, e)
   call MPI_Comm_rank(comm, rank, e)
   call MPI_Comm_size(comm, ranks, e)
   call get_command_argument(1, word)
   read (word, *) steps

   allocate (a(n, columns))
   do j = 1, columns
      a(:, j) = [(1d0/(mod(i*(j + rank*columns), 97) + 1), i=1, n)]
   end do
   x = 1
   mine = rank
   do step = 1, steps
      y = matmul(a, x)
      call MPI_Iallreduce(MPI_IN_PLACE, y, n, MPI_DOUBLE_PRECISION, MPI_SUM, comm, requests(1), e)
      call MPI_Irecv(token, 1, MPI_INTEGER, mod(rank + ranks - 1, ranks), 0, comm, requests(2), e)
      call MPI_Isend(mine, 1, MPI_INTEGER, mod(rank + 1, ranks), 0, comm, requests(3), e)
      if (mod(step, 2) == 0) call MPI_Waitany(3, requests, i, MPI_STATUS_IGNORE, e)
      call MPI_Waitall(3, requests, MPI_STATUSES_IGNORE, e)
      if (requests(1) /= MPI_REQUEST_NULL) error stop 'a finished request is not null'
      x = matmul(y, a)
      norm = sum(x**2)
      call MPI_Allreduce(MPI_IN_PLACE, norm, 1, MPI_DOUBLE_PRECISION, MPI_SUM, comm, e)
      x = x/sqrt(norm(1))
   end do

   z = cmplx(rank + 1, 2, kind(1d0))
   call MPI_Allreduce(MPI_IN_PLACE, z, 1, MPI_DOUBLE_COMPLEX, MPI_PROD, comm, e)
   flags = [rank == 1, .false.]
   call MPI_Allreduce(MPI_IN_PLACE, flags, 2, MPI_LOGICAL, MPI_LOR, comm, e)
   grid = rank
   call MPI_Bcast(grid(1, :), 5, MPI_INTEGER, ranks - 1, comm, e)

   counts = 1
   offsets = [(ranks - i, i=1, 64)]
   joined = 0
   call MPI_Allgatherv_init(own, 1, MPI_DOUBLE_PRECISION, joined, counts, offsets, MPI_DOUBLE_PRECISION, comm, &
                            MPI_INFO_NULL, again, e)
   do step = 1, 2
      own = rank*step
      call MPI_Start(again, e)
      call MPI_Wait(again, MPI_STATUS_IGNORE, e)
   end do
   call MPI_Request_free(again, e)

   call MPI_Ibarrier(comm, again, e)
   done = .false.
   do while (.not. done)
      call MPI_Test(again, done, MPI_STATUS_IGNORE, e)
   end do

   if (rank == 0) then
      print '(a, *(1x, es23.15))', 'result power', sqrt(norm), sum(y), z, joined(1:ranks)
      print '(a, *(1x, i0))', 'result integers', token, merge(1, 0, flags), grid
   end if
   call MPI_Comm_free(comm, e)
   call MPI_Finalize(e)
end program
