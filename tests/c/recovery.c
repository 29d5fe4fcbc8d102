// Shrink and quiesce.
#include "test.h"

void shrink(void) {
    join(NULL);
    CHECK(ranks == 3 && outboard_team_former_rank(team, 0) == -1);
    if (rank == 1) {
        _exit(0);
    }
    FAILS(outboard_barrier(team), OUTBOARD_ERROR_PEER_LOST, "rank 1");
    outboard_team *old = team;
    OK(outboard_team_shrink(old, 0, &team));
    OK(outboard_team_free(old));
    CHECK(outboard_team_size(team) == 2 && outboard_team_former_rank(team, outboard_team_rank(team)) == rank);
    CHECK(outboard_team_former_rank(team, 2) == -1 && outboard_team_former_rank(team, -1) == -1);
    CHECK(sum(team, rank + 1) == 4);
    leave();
}

void quiesce(void) {
    join(NULL);
    CHECK(sum(team, 1) == ranks);
    int32_t value = 1;
    outboard_request *ahead;
    if (rank == 0) {
        OK(outboard_iallreduce(team, &value, &value, 1, OUTBOARD_I32, OUTBOARD_SUM, &ahead));
    }
    // The struct of a later release is filled only as far as this one goes.
    struct {
        outboard_quiesced report;
        uint64_t added;
    } later = {{.size = 0}, 0};
    FAILS(outboard_team_quiesce(team, &later.report), OUTBOARD_ERROR_ARGUMENT, "sizeof(outboard_quiesced)");
    later.report.size = sizeof later;
    OK(outboard_team_quiesce(team, &later.report));
    CHECK(later.report.drained == 1 && later.report.most_posted == 2 && later.report.most_completed == 1);
    CHECK(later.report.size == sizeof later && later.added == 0);
    if (rank != 0) {
        OK(outboard_iallreduce(team, &value, &value, 1, OUTBOARD_I32, OUTBOARD_SUM, &ahead));
    }
    bool done;
    OK(outboard_request_wait_timeout(ahead, 20, &done));
    CHECK(!done);
    OK(outboard_team_resume(team));
    OK(outboard_request_wait(ahead));
    OK(outboard_request_free(ahead));
    CHECK(value == ranks);
    OK(outboard_team_quiesce(team, NULL));
    OK(outboard_team_resume(team));
    leave();
}
