/* Open MPI 4 has faults with any provider, which its own TCP lacks, and which would give a program wrong
 * data or hang it:
 *
 * 1. Before 4.1.6, a persistent send of a contiguous type ignores the type's offset. Alltoall uses such sends.
 * 2. A matched receive into a type with gaps never unpacks its data.
 * 3. A persistent buffered send sends old data, or too much, when it is started again.
 * 4. A receive that is matched or truncated never acknowledges a synchronous send. layer.rs does that.
 *
 * For the others, calls in Open MPI's table of message functions are wrapped. */
#include <dlfcn.h>
#include <limits.h>

#include "core.h"

/* MPI_Status, and the start of mca_pml_base_module_t, as all releases of Open MPI 4 have them. */
struct status {
    int source, tag, error, is_cancelled;
    size_t bytes;
};

struct table {
    void *earlier[9];
    int (*isend_init)(const void *, size_t count, void *type, int to, int tag, int mode, void *comm, void **request);
    void *between[7];
    int (*imrecv)(void *, size_t count, void *type, void **message, void **request);
    int (*mrecv)(void *, size_t count, void *type, void **message, struct status *);
};

enum { MPI_ERR_COUNT = 2, MPI_ERR_NO_MEM = 39, MPI_ERR_UNSUPPORTED_OPERATION = 52 };
enum { BUFFERED = 2, STANDARD = 4 };

static struct table *table, original;
static void *packed;
static int (*size_of)(void *type, long long *);
static int (*extent_of)(void *type, ptrdiff_t *start, ptrdiff_t *);
static int (*true_extent_of)(void *type, ptrdiff_t *start, ptrdiff_t *);
static int (*is_monotonic)(void *type);
static int (*convert)(const void *from, int count, void *type, void *to, int room, void *to_type);
static int (*start_request)(int (*query)(void *, struct status *), int (*release)(void *), int (*cancel)(void *, int),
                            void *state, void **request);
static int (*complete_request)(void *request);

/* Whether `count` elements lie as they are sent. If so, they have so many `bytes` from `offset` on. */
static bool is_plain(void *type, size_t count, ptrdiff_t *offset, size_t *bytes) {
    long long size;
    ptrdiff_t start, extent, true_extent;
    size_of(type, &size);
    extent_of(type, &start, &extent);
    true_extent_of(type, offset, &true_extent);
    *bytes = count * size;
    return !*bytes || (size == true_extent && (count == 1 || size == extent) && is_monotonic(type) == 1);
}

static int isend_init(const void *from, size_t count, void *type, int to, int tag, int mode, void *comm, void **request) {
    ptrdiff_t offset, true_extent;
    size_t bytes;
    if (mode == BUFFERED) {
        /* A short standard send does not wait for its receive either. */
        mode = STANDARD;
        is_plain(type, count, &offset, &bytes);
        if (bytes > MAX_INJECT_BYTES) {
            fputs("amcell: Open MPI 4 gets MPI_Bsend_init of over 16 KiB wrong with libfabric; use MPI_Ibsend\n", stderr);
            return MPI_ERR_UNSUPPORTED_OPERATION;
        }
    }
    true_extent_of(type, &offset, &true_extent);
    if (offset && is_plain(type, count, &offset, &bytes)) {
        return original.isend_init((const char *)from + offset, bytes, packed, to, tag, mode, comm, request);
    }
    return original.isend_init(from, count, type, to, tag, mode, comm, request);
}

static int mrecv(void *to, size_t count, void *type, void **message, struct status *status) {
    ptrdiff_t offset;
    size_t bytes;
    if (is_plain(type, count, &offset, &bytes)) return original.mrecv((char *)to + offset, bytes, packed, message, status);
    if (bytes > INT_MAX) return MPI_ERR_COUNT;
    void *copy = malloc(bytes);
    if (!copy) return MPI_ERR_NO_MEM;
    struct status own = {0};
    if (!status) status = &own;
    int error = original.mrecv(copy, bytes, packed, message, status);
    if (!error) error = convert(copy, status->bytes, packed, to, count, type);
    free(copy);
    return error;
}

static int query(void *saved, struct status *status) {
    *status = *(struct status *)saved;
    return status->error;
}

static int release(void *saved) {
    free(saved);
    return 0;
}

static int cancel(void *saved, int is_complete) {
    return 0;
}

/* The message has been matched, and its bytes come whatever its sender does. So this can wait for them. */
static int imrecv(void *to, size_t count, void *type, void **message, void **request) {
    ptrdiff_t offset;
    size_t bytes;
    if (is_plain(type, count, &offset, &bytes)) return original.imrecv((char *)to + offset, bytes, packed, message, request);
    struct status *saved = calloc(1, sizeof *saved);
    if (!saved) return MPI_ERR_NO_MEM;
    int error = mrecv(to, count, type, message, saved);
    saved->error = error;
    error = start_request(query, release, cancel, saved, request);
    return error ? error : complete_request(*request);
}

#define FIND(variable, name) ((variable) = dlsym(library, name))

static bool find_open_mpi(void) {
    void *library = dlopen("libmpi.so.40", RTLD_LAZY | RTLD_NOLOAD);
    if (!library) return false;
    int (*get_version)(char *, int *), length;
    char version[8192] = "";
    if (FIND(get_version, "PMPI_Get_library_version")) get_version(version, &length);
    bool is_known = !strncmp(version, "Open MPI v4.", 12) && FIND(packed, "ompi_mpi_packed") &&
                    FIND(size_of, "PMPI_Type_size_x") && FIND(extent_of, "PMPI_Type_get_extent") &&
                    FIND(true_extent_of, "PMPI_Type_get_true_extent") && FIND(is_monotonic, "opal_datatype_is_monotonic") &&
                    FIND(convert, "ompi_datatype_sndrcv") && FIND(start_request, "PMPI_Grequest_start") &&
                    FIND(complete_request, "PMPI_Grequest_complete") && FIND(table, "mca_pml");
    dlclose(library);
    return is_known;
}

int meet_open_mpi(const struct fi_info *info) {
    /* Open MPI opens one endpoint, and asks for tagged messages alone. */
    if (table || (info->caps & (FI_MSG | FI_TAGGED)) != FI_TAGGED) return 0;
    if (info->fabric_attr && info->fabric_attr->api_version == FI_VERSION(1, 5) && find_open_mpi()) return 1;
    if (!getenv("OMPI_MCA_mtl_ofi_provider_include")) return 0;
    fputs("amcell: the program needs the shared library of Open MPI 4, libmpi.so.40\n", stderr);
    return -1;
}

void mend_open_mpi(void) {
    if (!table || !table->mrecv || original.mrecv) return;
    original = *table;
    table->isend_init = isend_init;
    table->mrecv = mrecv;
    table->imrecv = imrecv;
}
