package config

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func parseSource(options string) (*Source, error) {
	parsed, err := Parse("t.yaml", []byte("sources: {s: {topic: t, "+options+"}}"))
	if err != nil {
		return nil, err
	}
	return parsed.Sources[0], nil
}

func TestInvalidCapturerOptions(t *testing.T) {
	for options, expected := range map[string]string{
		"heartbeat: beats":                    "sources.s.heartbeat: is for topics whose format is debezium, canal or maxwell",
		"max_delay: 0s":                       "sources.s.max_delay: is for topics whose format is debezium, canal or maxwell",
		"format: canal, heartbeat: a b":       "sources.s.heartbeat",
		"format: canal, max_delay: 5":         `sources.s.max_delay: "5" is not a duration`,
		"format: canal, max_delay: true":      `sources.s.max_delay: "true" is not a duration`,
		"format: maxwell, time_zone: UTC":     "sources.s.time_zone: is for topics whose format is canal",
		"format: canal, time_zone: Asia/Peru": `sources.s.time_zone: "Asia/Peru" is not a time zone`,
		"format: canal, time_zone: Local":     `sources.s.time_zone: "Local" is not a time zone`,
	} {
		_, err := parseSource(options)
		assert.ErrorContains(t, err, expected)
	}
}

func TestDefaultStallThresholdIncludesMaxDelay(t *testing.T) {
	source, err := parseSource("format: canal, max_delay: 10m")
	require.NoError(t, err)
	require.Equal(t, 15*time.Minute, source.StalledAfter.Duration)
}

func TestSourceFingerprintDependsOnTimeZoneOnly(t *testing.T) {
	getFingerprint := func(options string) string {
		source, err := parseSource("format: canal" + options)
		require.NoError(t, err)
		return source.GetFingerprint()
	}
	require.Equal(t, getFingerprint(""), getFingerprint(", time_zone: UTC, heartbeat: beats, max_delay: 1m"))
	require.NotEqual(t, getFingerprint(""), getFingerprint(", time_zone: Asia/Shanghai"))
}
