package command

import (
	"context"
	"io"
	"os"
	"time"

	"tallygate/ingest/fileimport"
	"tallygate/internal/apierror"
	"tallygate/internal/expr"
)

// maxUploadBytes bounds the disk space that one upload uses in the data directory.
const maxUploadBytes int64 = 8 << 30

type ImportRequest struct {
	SourceName, FileName string
	// PeriodEnd is in a format that ParsePeriodEnd accepts.
	PeriodEnd string
	// ReplacedFileName is the earlier file that this one corrects. IsAdditional declares that it corrects none.
	ReplacedFileName string
	IsAdditional     bool
}

// ParsePeriodEnd parses text as a time, a date or "now". parameterName identifies it in the error.
func ParsePeriodEnd(parameterName, text string) (time.Time, error) {
	if text == "now" {
		return time.Now(), nil
	}
	periodEnd, isValid := expr.ParseTime(text)
	if !isValid || periodEnd.Unix() <= 0 {
		return periodEnd, apierror.NewInvalid(
			"%s %q is not a time such as 2024-02-01 or 2024-02-01T00:00:00+08:00", parameterName, text)
	}
	return periodEnd, nil
}

// ImportFile imports content as a file of a source. The import makes two passes, so content is first copied to disk
// unless it is an io.Seeker.
func (s *Service) ImportFile(
	ctx context.Context, request ImportRequest, content io.Reader,
) (result fileimport.Result, err error) {
	job := fileimport.Import{
		FileName: request.FileName, ReplacedFileName: request.ReplacedFileName, IsAdditional: request.IsAdditional,
	}
	job.PeriodEnd, err = ParsePeriodEnd("through", request.PeriodEnd)
	switch {
	case err != nil:
		return result, err
	case job.FileName == "":
		return result, apierror.NewInvalid("name is missing; it identifies the file for a later correction")
	case job.IsAdditional && job.ReplacedFileName != "":
		return result, apierror.NewInvalid("replaces and add are mutually exclusive")
	}
	p, err := s.store.Plans.FetchEffective(ctx)
	if err != nil {
		return result, err
	}
	if job.Source, err = FindSource(p.Topology, request.SourceName); err != nil {
		return result, err
	}
	file, isSeekable := content.(io.ReadSeeker)
	if !isSeekable {
		spoolFile, err := s.createSpoolFile()
		if err != nil {
			return result, err
		}
		defer spoolFile.Close()
		if sizeBytes, err := io.Copy(spoolFile, io.LimitReader(content, maxUploadBytes+1)); err != nil {
			return result, err
		} else if sizeBytes > maxUploadBytes {
			return result, apierror.NewInvalid(
				"%s is larger than the upload limit of %d bytes", job.FileName, maxUploadBytes)
		}
		file = spoolFile
	}
	job.OpenFile = func() (io.Reader, error) {
		_, err := file.Seek(0, io.SeekStart)
		return file, err
	}
	// Kafka requests are retried until ctx ends, so the file caused any earlier error.
	result, err = job.Run(ctx, s.client.WithTopics(p.Topics))
	if err != nil && ctx.Err() == nil {
		err = apierror.NewInvalid("%w", err)
	}
	return result, err
}

// createSpoolFile returns an unlinked temporary file, so that a crash leaves no upload on disk.
func (s *Service) createSpoolFile() (*os.File, error) {
	if err := os.MkdirAll(s.dataDirectory, 0o750); err != nil {
		return nil, err
	}
	file, err := os.CreateTemp(s.dataDirectory, "upload-")
	if err == nil {
		_ = os.Remove(file.Name()) // The import also works on a system that cannot unlink an open file.
	}
	return file, err
}
