package query

import (
	"maps"
	"time"
)

// counts has the number of checked and failed items: records at the gate, or keys in the match stage.
type counts struct{ checked, failed int64 }

func (c counts) add(other counts) counts {
	return counts{c.checked + other.checked, c.failed + other.failed}
}

// resolutions lists the bucket widths of a timeSeries, finest first. A retention of 0 is unlimited.
var resolutions = [...]struct{ bucketWidth, retention time.Duration }{
	{5 * time.Second, 20 * time.Minute}, {time.Minute, 25 * time.Hour}, {time.Hour, 0},
}

// findResolution returns the index of the finest resolution whose retention includes since.
func findResolution(since time.Time) (i int) {
	for resolutions[i].retention > 0 && time.Since(since) > resolutions[i].retention {
		i++
	}
	return i
}

// timeSeries sums counts by key in tumbling windows, at each of the resolutions.
type timeSeries[K comparable] struct {
	// startTime is the timestamp from which the topic has been read.
	startTime time.Time
	// buckets is indexed by resolution, and then keyed by the bucket's start in Unix seconds.
	buckets [len(resolutions)]map[int64]map[K]counts
}

// newTimeSeries aligns startTime to the widest bucket, so that the bucket that contains since is complete.
func newTimeSeries[K comparable](since time.Time) timeSeries[K] {
	series := timeSeries[K]{startTime: since.Truncate(time.Hour)}
	for i := range resolutions {
		series.buckets[i] = map[int64]map[K]counts{}
	}
	return series
}

func (t *timeSeries[K]) covers(since time.Time) bool {
	return !t.startTime.IsZero() && !since.Before(t.startTime)
}

func (t *timeSeries[K]) addCounts(timestamp time.Time, key K, c counts) {
	for i := findResolution(timestamp); i < len(resolutions); i++ {
		startSeconds := timestamp.Truncate(resolutions[i].bucketWidth).Unix()
		if t.buckets[i][startSeconds] == nil {
			t.buckets[i][startSeconds] = map[K]counts{}
		}
		t.buckets[i][startSeconds][key] = t.buckets[i][startSeconds][key].add(c)
	}
}

// visitBuckets visits the bucket that contains since and all later ones, in unspecified order.
func (t *timeSeries[K]) visitBuckets(since time.Time, visit func(bucketStart time.Time, key K, c counts)) {
	i := findResolution(since)
	for startSeconds, bucket := range t.buckets[i] {
		if startSeconds >= since.Truncate(resolutions[i].bucketWidth).Unix() {
			for key, c := range bucket {
				visit(time.Unix(startSeconds, 0), key, c)
			}
		}
	}
}

func (t *timeSeries[K]) deleteExpired() {
	for i, resolution := range resolutions[:len(resolutions)-1] {
		minStartSeconds := time.Now().Add(-resolution.retention - resolution.bucketWidth).Unix()
		maps.DeleteFunc(t.buckets[i], func(startSeconds int64, _ map[K]counts) bool { return startSeconds < minStartSeconds })
	}
}

// dedupCache is a bounded map that evicts its entire older generation at once. That suffices for deduplication, because
// a duplicate record closely follows its original.
type dedupCache[K comparable] struct{ current, previous map[K]counts }

func (d *dedupCache[K]) get(key K) (c counts, found bool) {
	if c, found = d.current[key]; !found {
		c, found = d.previous[key]
	}
	return c, found
}

func (d *dedupCache[K]) put(key K, c counts) {
	const generationSize = 100_000
	if d.current == nil || len(d.current) == generationSize {
		d.current, d.previous = map[K]counts{}, d.current
	}
	d.current[key] = c
}
