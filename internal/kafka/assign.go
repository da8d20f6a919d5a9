package kafka

import (
	"cmp"
	"slices"
)

// Assignment is the partitions of one group member.
type Assignment struct {
	Active  []Partition `json:"active"`
	Standby []Partition `json:"standby"`
}

// assignPartitions is a sticky assignor with standbys. It balances partitions over the members, whose last
// assignments are previous, and moves as few as possible. A partition that must move prefers one of its standbys.
func assignPartitions(partitions []Partition, previous []Assignment, standbyCount int) []Assignment {
	if len(previous) == 0 {
		return nil
	}
	assignments := make([]Assignment, len(previous))
	// getMoveCost is 0 for the partition's previous owner, 1 for a standby, and 2 for a member without its state.
	getMoveCost := func(member int, partition Partition) int {
		switch {
		case slices.Contains(previous[member].Active, partition):
			return 0
		case slices.Contains(previous[member].Standby, partition):
			return 1
		}
		return 2
	}
	members := make([]int, len(previous))
	for i := range members {
		members[i] = i
	}
	compareLoad := func(a, b int) int { return len(assignments[a].Active) - len(assignments[b].Active) }
	for cost := range 3 {
		for _, partition := range partitions {
			member := slices.MinFunc(members, func(a, b int) int {
				return cmp.Or(getMoveCost(a, partition)-getMoveCost(b, partition), compareLoad(a, b))
			})
			if getMoveCost(member, partition) == cost {
				assignments[member].Active = append(assignments[member].Active, partition)
			}
		}
	}
	for {
		from, to := slices.MaxFunc(members, compareLoad), slices.MinFunc(members, compareLoad)
		if compareLoad(from, to) <= 1 {
			break
		}
		// Topics differ in throughput, so each topic is balanced too.
		fromTopics, toTopics := groupByTopic(assignments[from].Active), groupByTopic(assignments[to].Active)
		getSurplus := func(p Partition) int { return len(fromTopics[p.Topic]) - len(toTopics[p.Topic]) }
		moved := slices.MinFunc(assignments[from].Active, func(a, b Partition) int {
			return cmp.Or(getSurplus(b)-getSurplus(a),
				getMoveCost(to, a)-getMoveCost(to, b), getMoveCost(from, b)-getMoveCost(from, a))
		})
		assignments[from].Active = slices.DeleteFunc(assignments[from].Active, func(p Partition) bool { return p == moved })
		assignments[to].Active = append(assignments[to].Active, moved)
	}
	for _, partition := range partitions {
		isOwner := func(member int) bool { return slices.Contains(assignments[member].Active, partition) }
		candidates := slices.DeleteFunc(slices.Clone(members), isOwner)
		slices.SortStableFunc(candidates, func(a, b int) int {
			return cmp.Or(getMoveCost(a, partition)-getMoveCost(b, partition),
				len(assignments[a].Standby)-len(assignments[b].Standby))
		})
		for _, member := range candidates[:min(standbyCount, len(candidates))] {
			assignments[member].Standby = append(assignments[member].Standby, partition)
		}
	}
	return assignments
}
