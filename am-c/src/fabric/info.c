/* fi_getinfo: what the provider claims. */
#include "core.h"

#define KINDS (FI_MSG | FI_TAGGED)
#define DIRECTIONS (FI_SEND | FI_RECV)
#define PLACES (FI_LOCAL_COMM | FI_REMOTE_COMM)
#define CAPS (KINDS | DIRECTIONS | PLACES | FI_DIRECTED_RECV)
/* The high bit says that it is a provider's own. */
#define PROTOCOL (1U << 31 | 53)
/* As in Rust, for sends and for receives each. */
#define MAX_OPERATIONS (1 << 20)
/* Each endpoint takes a thread and several descriptors, which run out first. */
#define MAX_OBJECTS (1 << 16)

static bool is_ours(const char *name) {
    return !name || !strcmp(name, PROVIDER);
}

static bool tx_fits(const struct fi_tx_attr *tx) {
    return !(tx->caps & ~CAPS) && !(tx->op_flags & ~SEND_FLAGS) && !(tx->msg_order & ~FI_ORDER_SAS) &&
           !tx->comp_order && tx->inject_size <= MAX_INJECT_BYTES && tx->size <= MAX_OPERATIONS &&
           tx->iov_limit <= 1 && !tx->rma_iov_limit;
}

static bool rx_fits(const struct fi_rx_attr *rx) {
    return !(rx->caps & ~CAPS) && !(rx->op_flags & ~FI_COMPLETION) && !(rx->msg_order & ~FI_ORDER_SAS) &&
           !rx->comp_order && rx->size <= MAX_OPERATIONS && rx->iov_limit <= 1;
}

static bool ep_fits(const struct fi_ep_attr *ep) {
    return (ep->type == FI_EP_UNSPEC || ep->type == FI_EP_RDM) && (!ep->protocol || ep->protocol == PROTOCOL) &&
           ep->protocol_version <= 1 && ep->max_msg_size <= MAX_MESSAGE_BYTES && !ep->max_order_raw_size &&
           !ep->max_order_war_size && !ep->max_order_waw_size && ep->tx_ctx_cnt <= 1 && ep->rx_ctx_cnt <= 1 &&
           !ep->auth_key_size;
}

static bool domain_fits(const struct fi_domain_attr *domain) {
    return is_ours(domain->name) && !(domain->caps & ~PLACES) && domain->cq_data_size <= sizeof(uint64_t) &&
           domain->cq_cnt <= MAX_OBJECTS && domain->ep_cnt <= MAX_OBJECTS && domain->max_ep_tx_ctx <= 1 &&
           domain->max_ep_rx_ctx <= 1 && !domain->max_ep_stx_ctx && !domain->max_ep_srx_ctx && !domain->cntr_cnt &&
           !domain->auth_key_size;
}

bool is_offered(const struct fi_info *info) {
    return !(info->caps & ~CAPS) && info->addr_format == FI_FORMAT_UNSPEC &&
           (!info->src_addr || info->src_addrlen == sizeof(struct name)) &&
           (!info->dest_addr || info->dest_addrlen == sizeof(struct name)) &&
           (!info->tx_attr || tx_fits(info->tx_attr)) && (!info->rx_attr || rx_fits(info->rx_attr)) &&
           (!info->ep_attr || ep_fits(info->ep_attr)) && (!info->domain_attr || domain_fits(info->domain_attr)) &&
           (!info->fabric_attr || is_ours(info->fabric_attr->name));
}

/* A program gets only the primary capabilities that it asks for, or all if it asks for none. */
static uint64_t caps_for(uint64_t wanted) {
    if (!wanted) return CAPS;
    return wanted | PLACES | (wanted & KINDS ? 0 : KINDS) | (wanted & DIRECTIONS ? 0 : DIRECTIONS);
}

static void describe(struct fi_info *info, uint64_t caps) {
    info->caps = caps;
    info->tx_attr->caps = caps & (KINDS | FI_SEND);
    info->tx_attr->msg_order = info->rx_attr->msg_order = FI_ORDER_SAS;
    info->tx_attr->inject_size = MAX_INJECT_BYTES;
    info->tx_attr->size = info->rx_attr->size = MAX_OPERATIONS;
    info->tx_attr->iov_limit = info->rx_attr->iov_limit = 1;
    info->rx_attr->caps = caps & (KINDS | FI_RECV | FI_DIRECTED_RECV);

    struct fi_ep_attr *ep = info->ep_attr;
    ep->type = FI_EP_RDM;
    ep->protocol = PROTOCOL;
    ep->protocol_version = 1;
    ep->max_msg_size = MAX_MESSAGE_BYTES;
    /* This is how libfabric says that each of the 64 bits can be masked. */
    ep->mem_tag_format = 0xAAAAAAAAAAAAAAAA;
    ep->tx_ctx_cnt = ep->rx_ctx_cnt = 1;

    struct fi_domain_attr *domain = info->domain_attr;
    domain->threading = FI_THREAD_SAFE;
    domain->control_progress = domain->data_progress = FI_PROGRESS_AUTO;
    domain->resource_mgmt = FI_RM_ENABLED;
    domain->cq_data_size = sizeof(uint64_t);
    domain->cq_cnt = domain->ep_cnt = domain->tx_ctx_cnt = domain->rx_ctx_cnt = MAX_OBJECTS;
    domain->max_ep_tx_ctx = domain->max_ep_rx_ctx = domain->mr_iov_limit = 1;
    domain->mr_key_size = sizeof(uint64_t);
    domain->caps = PLACES;
}

/* Any of the program's choices among these is as good as another. */
static void follow(struct fi_info *info, const struct fi_info *hints) {
    if (hints->tx_attr) info->tx_attr->op_flags = hints->tx_attr->op_flags;
    if (hints->rx_attr) info->rx_attr->op_flags = hints->rx_attr->op_flags;
    if (hints->ep_attr && hints->ep_attr->mem_tag_format) info->ep_attr->mem_tag_format = hints->ep_attr->mem_tag_format;
    const struct fi_domain_attr *wanted = hints->domain_attr;
    if (!wanted) return;
    struct fi_domain_attr *domain = info->domain_attr;
    domain->av_type = wanted->av_type;
    if (wanted->threading) domain->threading = wanted->threading;
    if (wanted->control_progress) domain->control_progress = wanted->control_progress;
    if (wanted->data_progress) domain->data_progress = wanted->data_progress;
    if (wanted->resource_mgmt) domain->resource_mgmt = wanted->resource_mgmt;
}

static void *copy_name(const struct name *name, size_t *length) {
    struct name *copy = malloc(*length = sizeof *name);
    if (copy) *copy = *name;
    return copy;
}

int get_info(uint32_t version, const char *node, const char *service, uint64_t flags, const struct fi_info *hints,
             struct fi_info **result) {
    if (version < FI_VERSION(1, 5) || (hints && !is_offered(hints))) return -FI_ENODATA;
    /* A name holds a secret, so no node and service can lead to a peer's. */
    if ((node || service) && !(flags & FI_SOURCE)) return -FI_ENODATA;
    struct name source;
    if (amcell_fabric_source(node, service, &source)) return -FI_ENODATA;
    if (!(flags & FI_SOURCE) && hints && hints->src_addr) memcpy(&source, hints->src_addr, sizeof source);
    struct fi_info *info = fi_allocinfo();
    if (!info) return -FI_ENOMEM;
    describe(info, caps_for(hints ? hints->caps : 0));
    if (hints) follow(info, hints);
    info->fabric_attr->name = strdup(PROVIDER);
    info->domain_attr->name = strdup(PROVIDER);
    info->src_addr = copy_name(&source, &info->src_addrlen);
    bool has_destination = hints && hints->dest_addr;
    if (has_destination) info->dest_addr = copy_name(hints->dest_addr, &info->dest_addrlen);
    if (!info->fabric_attr->name || !info->domain_attr->name || !info->src_addr || (has_destination && !info->dest_addr)) {
        fi_freeinfo(info);
        return -FI_ENOMEM;
    }
    *result = info;
    return 0;
}
