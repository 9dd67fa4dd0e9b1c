/* MPI-IO and parallel HDF5 on one file: `ranks A B`, where A and B show the same directory.
 * Ranks take the mounts in turn, and each checks what its neighbour, on the other mount, wrote. */
#include <hdf5.h>
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { RECORD = 47008, RECORDS = 48 };
static unsigned char wanted[RECORDS][RECORD], found[RECORDS][RECORD];
static int rank, ranks, neighbour;

#define CHECK(holds)                                                       \
  do {                                                                     \
    if (!(holds)) {                                                        \
      fprintf(stderr, "rank %d, line %d: %s\n", rank, __LINE__, #holds);   \
      MPI_Abort(MPI_COMM_WORLD, 1);                                        \
    }                                                                      \
  } while (0)

static void fill(int writer) {
  for (unsigned record = 0; record < RECORDS; record++)
    for (unsigned at = 0; at < RECORD; at++)
      wanted[record][at] = ((record * ranks + writer) * RECORD + at) % 251 + 1;
  memset(found, 0, sizeof found);
}

static void view(MPI_File file, int writer) {
  MPI_Datatype interleaved;
  MPI_Type_vector(RECORDS, RECORD, ranks * RECORD, MPI_BYTE, &interleaved);
  MPI_Type_commit(&interleaved);
  CHECK(!MPI_File_set_view(file, writer * RECORD, MPI_BYTE, interleaved, "native", MPI_INFO_NULL));
}

static void mpi_io(const char *name, int collective) {
  MPI_File file;
  MPI_Offset size;
  CHECK(!MPI_File_open(MPI_COMM_WORLD, name, MPI_MODE_CREATE | MPI_MODE_RDWR, MPI_INFO_NULL, &file));
  fill(rank);
  view(file, rank);
  CHECK(!(collective ? MPI_File_write_all : MPI_File_write)(file, wanted, sizeof wanted, MPI_BYTE, MPI_STATUS_IGNORE));
  CHECK(!MPI_File_sync(file) && !MPI_Barrier(MPI_COMM_WORLD) && !MPI_File_sync(file));
  fill(neighbour);
  view(file, neighbour);
  CHECK(!(collective ? MPI_File_read_all : MPI_File_read)(file, found, sizeof found, MPI_BYTE, MPI_STATUS_IGNORE));
  CHECK(!memcmp(found, wanted, sizeof found));
  CHECK(!MPI_File_get_size(file, &size) && size == (MPI_Offset)sizeof wanted * ranks);
  CHECK(!MPI_File_close(&file));
}

static void hdf5(const char *name, H5FD_mpio_xfer_t mode) {
  hsize_t whole[] = {RECORDS, ranks, RECORD}, part[] = {RECORDS, 1, RECORD};
  hid_t access = H5Pcreate(H5P_FILE_ACCESS), transfer = H5Pcreate(H5P_DATASET_XFER);
  hid_t space = H5Screate_simple(3, whole, NULL), memory = H5Screate_simple(3, part, NULL);
  CHECK(H5Pset_fapl_mpio(access, MPI_COMM_WORLD, MPI_INFO_NULL) >= 0 && H5Pset_dxpl_mpio(transfer, mode) >= 0);

  hid_t file = H5Fcreate(name, H5F_ACC_TRUNC, H5P_DEFAULT, access);
  hid_t data = H5Dcreate2(file, "data", H5T_NATIVE_UCHAR, space, H5P_DEFAULT, H5P_DEFAULT, H5P_DEFAULT);
  fill(rank);
  H5Sselect_hyperslab(space, H5S_SELECT_SET, (hsize_t[]){0, rank, 0}, NULL, part, NULL);
  CHECK(H5Dwrite(data, H5T_NATIVE_UCHAR, memory, space, transfer, wanted) >= 0);
  CHECK(H5Dclose(data) >= 0 && H5Fclose(file) >= 0 && !MPI_Barrier(MPI_COMM_WORLD));

  file = H5Fopen(name, H5F_ACC_RDONLY, access);
  data = H5Dopen2(file, "data", H5P_DEFAULT);
  fill(neighbour);
  H5Sselect_hyperslab(space, H5S_SELECT_SET, (hsize_t[]){0, neighbour, 0}, NULL, part, NULL);
  CHECK(H5Dread(data, H5T_NATIVE_UCHAR, memory, space, transfer, found) >= 0);
  CHECK(!memcmp(found, wanted, sizeof found));
  CHECK(H5Dclose(data) >= 0 && H5Fclose(file) >= 0);
}

int main(int argc, char **argv) {
  MPI_Init(&argc, &argv);
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &ranks);
  neighbour = (rank + 1) % ranks;
  CHECK(argc == 3 && !chdir(argv[1 + rank % 2]));
  mpi_io("independent", 0);
  mpi_io("collective", 1);
  hdf5("independent.h5", H5FD_MPIO_INDEPENDENT);
  hdf5("collective.h5", H5FD_MPIO_COLLECTIVE);
  puts("verified");
  return MPI_Finalize();
}
