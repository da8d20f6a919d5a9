package editor

import (
	"testing"

	"github.com/stretchr/testify/require"

	"tallygate/internal/apierror"
	"tallygate/internal/auth"
	"tallygate/internal/plan"
	"tallygate/internal/yamlconfig"
)

// publishEdit publishes newDraft(replacements...) as the next version, as an admin.
func (f *fixture) publishEdit(replacements ...string) {
	draft := f.newDraft(replacements...)
	draft.BaseVersion = len(f.plans.ListVersions())
	_, err := f.PublishDraft(f.t.Context(), PublishRequest{Draft: draft, Actor: "admin"})
	require.NoError(f.t, err)
}

func TestResolutionAppliesOnlyToTheResolvedVersion(t *testing.T) {
	f := newFixture(t)
	draft := f.newDraft("< 9", "< 7")
	resolutions := []yamlconfig.Resolution{{Path: []string{"rules", "billed", "check"}, Keep: yamlconfig.Ours}}
	f.publishEdit("< 9", "< 8")
	f.publishEdit("< 9", "< 6", "row.no, fields", "row.id, fields")

	_, err := f.RebaseDraft(t.Context(), RebaseRequest{Draft: draft, LatestVersion: 2, Resolutions: resolutions})
	var conflict *MergeError
	require.ErrorAs(t, err, &conflict)
	require.Equal(t, 3, conflict.Latest)
	require.Equal(t, "count(pay) < 6", conflict.Conflicts[0].Theirs)

	merged, err := f.RebaseDraft(t.Context(), RebaseRequest{Draft: draft, LatestVersion: 3, Resolutions: resolutions})
	require.NoError(t, err)
	require.Equal(t, Draft{3, f.newDraft("< 9", "< 7", "row.no, fields", "row.id, fields").Text}, merged)
}

func TestMemberCanRevertAVersionAfterAnotherTeamHasPublished(t *testing.T) {
	f := newFixture(t)
	f.publishEdit("team: payments, sides", "team: payments, shadow: true, sides")
	f.publishEdit("team: payments, sides", "team: payments, shadow: true, sides", "< 9", "< 8")

	_, err := f.RollBackToVersion(f.newMemberContext(), 1, PublishOptions{BaseVersion: 3})
	require.ErrorIs(t, err, auth.ErrForbidden)
	_, err = f.RevertVersion(f.newMemberContext(), 3, PublishOptions{BaseVersion: 3}, nil)
	require.ErrorContains(t, err, "rule billed belongs to team billing")
	_, err = f.RevertVersion(f.newMemberContext(), 2, PublishOptions{BaseVersion: 2}, nil)
	require.ErrorIs(t, err, apierror.ErrConflict, "BaseVersion is stale")
	_, err = f.RevertVersion(f.newMemberContext(), 1, PublishOptions{BaseVersion: 3}, nil)
	require.ErrorIs(t, err, apierror.ErrInvalid)

	_, err = f.RevertVersion(f.newMemberContext(), 2, PublishOptions{BaseVersion: 3, Author: "ann"}, nil)
	require.NoError(t, err)
	latest, err := f.GetVersion(t.Context(), LatestVersion)
	require.NoError(t, err)
	require.Equal(t, []any{4, "ann", plan.OriginRevert}, []any{latest.Number, latest.Author, latest.Origin})
	require.Equal(t, f.newDraft("< 9", "< 8").Text, latest.SourceText)
}

func TestRevertIsRejectedIfALaterVersionDependsOnIt(t *testing.T) {
	f := newFixture(t)
	addition := []string{"sources:\n", "sources:\n  bank: {topic: bank}\n", "< 9", "< 8"}
	f.publishEdit(addition...)
	f.publishEdit(append(addition, "ledger: {key", "bank: {key", "< 8", "< 7")...)

	_, err := f.RevertVersion(t.Context(), 2, PublishOptions{BaseVersion: LatestVersion}, nil)
	require.ErrorContains(t, err, "rules.billed.check is count(pay) < 9 in version 1 and count(pay) < 7 in version 3")
	resolutions := []yamlconfig.Resolution{{Path: []string{"rules", "billed", "check"}, Keep: yamlconfig.Theirs}}
	_, err = f.RevertVersion(t.Context(), 2, PublishOptions{BaseVersion: 3}, resolutions)
	require.ErrorIs(t, err, apierror.ErrConflict)
	require.ErrorContains(t, err, `there is no source named "bank"`)
}
