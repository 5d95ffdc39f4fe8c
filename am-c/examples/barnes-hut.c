/* Gravity by Barnes and Hut's method:  barnes-hut [BODIES]
 *
 * All workers build one octree of pointers, under a lock for each of 64 cubes. Each then walks it for the forces on
 * its own bodies, and checks some of those against the plain sum over all bodies. */
#include <math.h>

#include "workers.h"

/* A cube that is seen under less than this angle counts as one body. */
static const double OPENING = 0.4;
static const double SOFTENING = 1e-4;

/* A body, or a cube that has several. */
struct node {
    double mass, place[3];
    /* It is 0 for a body. */
    double width;
    struct node *children[8];
};

/* A worker's own part of the memory for cubes. */
struct pool {
    struct node *next, *end;
};

/* Which eighth of its cube, at this depth, a body is in. */
static int octant(const struct node *body, int depth) {
    int found = 0;
    for (int axis = 0; axis < 3; axis++) found |= ((long)ldexp(body->place[axis], depth + 1) & 1) << axis;
    return found;
}

static void insert(struct node **slot, struct node *body, int depth, struct pool *pool) {
    for (; *slot; slot = (*slot)->children + octant(body, depth++)) {
        if ((*slot)->width) continue;
        require(pool->next < pool->end, "there is room for the tree");
        struct node *other = *slot;
        *slot = pool->next++;
        (*slot)->width = ldexp(1, -depth);
        (*slot)->children[octant(other, depth)] = other;
    }
    *slot = body;
}

/* Gives each cube its mass, and the centre of that. */
static void weigh(struct node *node) {
    if (!node || !node->width) return;
    for (int index = 0; index < 8; index++) {
        struct node *child = node->children[index];
        if (!child) continue;
        weigh(child);
        node->mass += child->mass;
        for (int axis = 0; axis < 3; axis++) node->place[axis] += child->mass * child->place[axis];
    }
    for (int axis = 0; axis < 3; axis++) node->place[axis] /= node->mass;
}

static void pull(const struct node *node, const struct node *body, double force[3]) {
    if (!node) return;
    double apart[3], square = SOFTENING;
    for (int axis = 0; axis < 3; axis++) {
        apart[axis] = node->place[axis] - body->place[axis];
        square += apart[axis] * apart[axis];
    }
    if (node->width * node->width > OPENING * OPENING * square) {
        for (int index = 0; index < 8; index++) pull(node->children[index], body, force);
    } else {
        for (int axis = 0; axis < 3; axis++) force[axis] += node->mass * apart[axis] / (square * sqrt(square));
    }
}

static void work(int me, int workers, char **arguments) {
    long count = arguments[0] ? atol(arguments[0]) : 20000, room = count / workers + 1000;
    require(count >= 1000 && count < 1L << 31, "there are from 1,000 to two billion bodies");
    long first = count * me / workers, end = count * (me + 1) / workers;
    struct node *bodies = allocate(count * sizeof *bodies), *cubes = allocate(workers * room * sizeof *cubes);
    struct node **roots = allocate(LOCKS * sizeof *roots);
    for (long index = first; index < end; index++) {
        unsigned short seed[3] = {index * 40503, index * index >> 7, index >> 8};
        bodies[index].mass = 1 + index % 3;
        for (int axis = 0; axis < 3; axis++) bodies[index].place[axis] = erand48(seed);
    }

    double start = seconds();
    struct pool pool = {cubes + me * room, cubes + (me + 1) * room};
    for (int turn = 0; turn < LOCKS; turn++) {
        int root = (turn + me * LOCKS / workers) % LOCKS;
        lock(root);
        for (struct node *body = bodies + first; body < bodies + end; body++) {
            if (8 * octant(body, 0) + octant(body, 1) == root) insert(roots + root, body, 2, &pool);
        }
        unlock(root);
    }
    barrier();
    for (int root = me; root < LOCKS; root += workers) weigh(roots[root]);
    barrier();
    double(*forces)[3] = calloc(end - first, sizeof *forces);
    require(forces != NULL, "there is memory");
    for (long index = first; index < end; index++) {
        for (int root = 0; root < LOCKS; root++) pull(roots[root], bodies + index, forces[index - first]);
    }
    barrier();
    double time = seconds() - start, mass = 0, error = 0, total = 0;

    for (int root = 0; root < LOCKS; root++) mass += roots[root] ? roots[root]->mass : 0;
    for (long index = 0; index < count; index++) mass -= bodies[index].mass;
    require(mass == 0, "the tree has every body once");
    for (long index = first; index < end; index += 1 + (end - first) / 20) {
        double exact[3] = {0};
        for (long other = 0; other < count; other++) pull(bodies + other, bodies + index, exact);
        for (int axis = 0; axis < 3; axis++) error += fabs(forces[index - first][axis] - exact[axis]), total += fabs(exact[axis]);
    }
    require(error < 0.01 * total, "the forces are within 1% of the plain sum");
    barrier();
    if (me == 0) printf("ok on %d workers, in %.3f s\n", workers, time);
    free(forces);
}
